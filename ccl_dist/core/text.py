"""Turn the bytes of a user's file into text."""

import io
import re

from ccl_dist.core.errors import UserError, some

UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
TWO_BYTE_PAGES = ("cp932", "gb18030", "cp949", "big5hkscs")
CODE_PAGES = (*(f"cp{number}" for number in range(1250, 1258)), "cp874", *TWO_BYTE_PAGES)
"""The encodings in which Windows, and so a spreadsheet, saves text."""
UNSURE = 0.02  # a confidence of chardet's. A table is mostly digits, so even a clear case gets little more.


def decode_text(
    content: bytes, origin: object, encoding: str | None = None, usual: str | None = None
) -> tuple[str, str]:
    """Return the text of a file's `content`, with plain line feeds, and its encoding.

    `origin` names the file in messages. Without an `encoding`, it is detected. `usual` is the encoding of an earlier
    file of the same kind, such as the one that a model was trained on. It settles which code page a file is in.
    """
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
    """Return chardet's guess, or the `usual` encoding if both are code pages.

    If several code pages are likely, and they read the file differently, a `UserError` asks which is right.
    """
    import chardet

    n_bytes = 1 << 16 if content.isascii() else len(content) + 1  # the telling bytes may come anywhere
    guesses = chardet.detect_all(
        content, ignore_threshold=True, max_bytes=n_bytes, include_encodings=UNICODE + CODE_PAGES
    )
    top_confidence = guesses[0]["confidence"]
    likely = [guess["encoding"] or "utf-8" for guess in guesses if guess["confidence"] >= top_confidence / 2]
    best = likely[0]
    if is_unicode(best):
        return best
    if usual and not is_unicode(usual):
        return usual
    # The commonest code page is ruled out less readily, and never where chardet is unsure of them all.
    in_cp1252 = max((guess["confidence"] for guess in guesses if guess["encoding"] == "Windows-1252"), default=0)
    if top_confidence < UNSURE or in_cp1252 >= top_confidence / 3:
        likely.append("cp1252")
    # chardet is sure of whether letters take one byte or two. What it confuses are code pages of one kind.
    of_one_kind = [encoding for encoding in likely if _takes_two_bytes(encoding) == _takes_two_bytes(best)]
    _refuse_several_readings(content, origin, of_one_kind)
    return best


def _refuse_several_readings(content: bytes, origin: object, encodings: list[str]) -> None:
    """Refuse a file that these `encodings` read differently, and show the table cells in question."""
    # Each is a byte outside ASCII, with up to 40 bytes on either side that hold no separator.
    cells = dict.fromkeys(re.findall(rb"[^,;\t\r\n]{0,40}[\x80-\xff][^,;\t\r\n]{0,40}", content))
    doubtful = [cell for cell in cells if len({cell.decode(encoding, "replace") for encoding in encodings}) > 1]
    if not doubtful:
        return
    # Of the encodings that give the same text, only the first is offered. cp1252 is the commonest, so it goes first.
    encoding_by_text: dict[str, str] = {}
    for encoding in sorted(encodings, key=lambda name: "1252" not in name):
        decoded = some([repr(cell.decode(encoding, "replace")) for cell in doubtful[:3]])
        encoding_by_text.setdefault(decoded, encoding)
    choices = "; ".join(f"in {encoding}, {text}" for text, encoding in encoding_by_text.items())
    line = content.count(b"\n", 0, content.index(doubtful[0])) + 1
    raise UserError(
        f"{origin}, line {line}: the file does not say its encoding, and its cells have several readings: {choices}. "
        "Set data.encoding to the right one, or save it as UTF-8.",
        code="which-encoding",
    )
