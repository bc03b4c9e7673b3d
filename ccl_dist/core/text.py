"""Turn the bytes of a user's file into text."""

import io
import re

from ccl_dist.core.errors import UserError, some

UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
TWO_BYTE_PAGES = ("cp932", "gb18030", "cp949", "big5hkscs")
CODE_PAGES = (*(f"cp{number}" for number in range(1250, 1258)), "cp874", *TWO_BYTE_PAGES)
"""The encodings in which Windows, and so a spreadsheet, saves text."""


def decode_text(
    content: bytes, origin: object, encoding: str | None = None, usual: str | None = None
) -> tuple[str, str]:
    """Return the text, with plain line feeds, and its encoding. A file that is not Unicode gets any `usual` one."""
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
    """Return chardet's guess, unless another that it finds half as likely reads the file otherwise."""
    import chardet

    guesses = chardet.detect_all(
        content, ignore_threshold=True, max_bytes=len(content) + 1, include_encodings=UNICODE + CODE_PAGES
    )
    likely = [guess["encoding"] or "utf-8" for guess in guesses if guess["confidence"] >= guesses[0]["confidence"] / 2]
    best = likely[0]
    if is_unicode(best):
        return best
    if usual and not is_unicode(usual):
        return usual
    # chardet is sure of whether letters take one byte or two. What it confuses are code pages of one kind.
    _refuse_several_readings(
        content, origin, [each for each in likely if _takes_two_bytes(each) == _takes_two_bytes(best)]
    )
    return best


def _refuse_several_readings(content: bytes, origin: object, encodings: list[str]) -> None:
    """Refuse a file that these `encodings` read differently, and show the cells in question."""
    cells = dict.fromkeys(re.findall(rb"[^,;\t\r\n]{0,40}[\x80-\xff][^,;\t\r\n]{0,40}", content))
    doubtful = [cell for cell in cells if len({cell.decode(encoding, "replace") for encoding in encodings}) > 1]
    if not doubtful:
        return
    readings: dict[str, str] = {}
    for encoding in sorted(encodings, key=lambda each: "1252" not in each):  # the commonest stands for its equals
        readings.setdefault(some([repr(cell.decode(encoding, "replace")) for cell in doubtful[:3]]), encoding)
    choices = "; ".join(f"in {encoding}, {text}" for text, encoding in readings.items())
    line = content.count(b"\n", 0, content.index(doubtful[0])) + 1
    raise UserError(
        f"{origin}, line {line}: the file does not say its encoding, and its cells have several readings: {choices}. "
        "Set data.encoding to the right one, or save it as UTF-8.",
        code="which-encoding",
    )
