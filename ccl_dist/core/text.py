"""A user's text file, from its bytes."""

import io
import re

from ccl_dist.core.errors import UserError, some

UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
TWO_BYTE_PAGES = ("cp932", "gb18030", "cp949", "big5hkscs")
CODE_PAGES = (*(f"cp{number}" for number in range(1250, 1258)), "cp874", *TWO_BYTE_PAGES)
"""Those in which Windows, and so a spreadsheet, saves text."""


def decode_text(
    content: bytes, origin: object, encoding: str | None = None, usual: str | None = None
) -> tuple[str, str]:
    """The text, with plain line feeds, and its encoding. A file that is not Unicode has the `usual` one, if given."""
    encoding = encoding or _encoding_of(content, origin, usual)
    try:
        return io.TextIOWrapper(io.BytesIO(content), encoding).read().removeprefix("\ufeff"), encoding
    except LookupError:
        raise UserError(
            f"There is no encoding {encoding!r}. Set data.encoding to one such as cp1252.", code="unknown-encoding"
        ) from None
    except UnicodeError as error:
        raise UserError(
            f"{origin} is not {encoding} text ({error}). Set data.encoding, or save as UTF-8.", code="wrong-encoding"
        ) from error


def is_unicode(encoding: str) -> bool:
    return encoding.lower().startswith(("utf", "ascii"))


def _takes_two_bytes(encoding: str) -> bool:
    return encoding.lower().startswith((*TWO_BYTE_PAGES, "big5"))


def _encoding_of(content: bytes, origin: object, usual: str | None) -> str:
    """chardet's guess, unless another that it finds half as likely reads the file otherwise."""
    import chardet

    guesses = chardet.detect_all(
        content, ignore_threshold=True, max_bytes=len(content) + 1, include_encodings=UNICODE + CODE_PAGES
    )
    best, *rivals = [
        each["encoding"] or "utf-8" for each in guesses if each["confidence"] >= guesses[0]["confidence"] / 2
    ]
    if is_unicode(best):
        return best
    if usual and not is_unicode(usual):
        return usual
    cells = list(dict.fromkeys(re.findall(rb"[^,;\t\r\n]{0,40}[\x80-\xff][^,;\t\r\n]{0,40}", content)))
    # chardet is sure of whether letters take one byte or two. What it confuses are code pages of one kind.
    likely = [best, *(each for each in rivals if _takes_two_bytes(each) == _takes_two_bytes(best))]
    doubtful = [cell for cell in cells if len({cell.decode(each, "replace") for each in likely}) > 1]
    if not doubtful:
        return best
    readings: dict[str, str] = {}
    for each in sorted(likely, key=lambda each: "1252" not in each):  # the commonest stands for its equals
        readings.setdefault(some([repr(cell.decode(each, "replace")) for cell in doubtful[:3]]), each)
    choices = "; ".join(f"in {encoding}, {text}" for text, encoding in readings.items())
    line = content.count(b"\n", 0, content.index(doubtful[0])) + 1
    raise UserError(
        f"{origin}, line {line}: the file does not say its encoding, and its cells have several readings: {choices}. "
        "Set data.encoding to the right one, or save it as UTF-8.",
        code="which-encoding",
    )
