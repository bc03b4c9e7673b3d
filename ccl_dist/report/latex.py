"""Tables in LaTeX that need no package but booktabs. Users' text stays text, under every engine."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_lowercase

PREAMBLE = r"% Needs \usepackage{booktabs}."
MAX_ROWS = 30  # a float cannot break across pages
WRAP_FROM = 24  # a row's name of this many characters makes the first column wrap
_SYMBOLS = {
    **{symbol: "\\" + symbol for symbol in "&%$#_{}"},
    **{symbol: f"{{{symbol}}}" for symbol in "[]*"},  # after a line's end they would be its arguments
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "\\": r"\textbackslash{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "≤": r"$\leq$",
    "≥": r"$\geq$",
}
_IN_EVERY_FONT = "ßæÆœŒøØłŁ£€°±…\u2013\u2014\u2018\u2019“”"
# The combining accents that pdfLaTeX can set on a Latin letter.
_ACCENTS = "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327"


@dataclass(frozen=True)
class Row:
    """One row of a table."""

    name: str
    """The first cell, as plain text."""
    cells: Sequence[str]
    """The other cells, as LaTeX."""
    footnotes: Sequence[str] = ()
    """The row's footnotes, as plain text."""


def table(caption: str, label: str, header: Sequence[str], rows: Sequence[Row], legend: str = "") -> str:
    """Return a table as LaTeX. `header` and `legend` are LaTeX already, and `caption` is plain text.

    The `legend` goes below the table, and `tab:` with the `label` is the key for references to it. A long table
    becomes several, each with the footnotes of its own rows.
    """
    parts = []
    for number, start in enumerate(range(0, len(rows), MAX_ROWS), start=1):
        part_caption = caption if number == 1 else f"{caption} (continued)"
        part_label = label if number == 1 else f"{label}-{number}"
        parts.append(_float(part_caption, part_label, header, rows[start : start + MAX_ROWS], legend))
    return "\n\n".join(parts)


def _float(caption: str, label: str, header: Sequence[str], rows: Sequence[Row], legend: str) -> str:
    """Return one `table` environment, which LaTeX calls a float. The arguments are those of `table`."""
    footnotes = list(dict.fromkeys(note for row in rows for note in row.footnotes))
    lines = []
    for row in rows:
        marks = ",".join(_mark(footnotes.index(note)) for note in row.footnotes)
        name = text(row.name).replace("=", r"=\penalty100{}")  # lets a long `key=value` break after the "="
        if marks:
            name += f"$^{{{marks}}}$"
        lines.append(" & ".join([name, *row.cells]) + r" \\")
    first_column = "l"
    if max(len(row.name) for row in rows) >= WRAP_FROM:
        first_column = r"p{0.3\linewidth}"
        lines = [rf"\raggedright {line}" for line in lines]
    columns = first_column + "l" * (len(header) - 1)
    notes = [legend, *(f"$^{{{_mark(number)}}}$ {text(note)}" for number, note in enumerate(footnotes))]
    return "\n".join(
        [
            r"\begin{table}[htbp]",
            r"\centering\footnotesize\setlength{\tabcolsep}{4pt}",
            rf"\caption{{{text(caption)}}}",
            rf"\label{{tab:{label}}}",
            rf"\begin{{tabular}}{{@{{}}{columns}@{{}}}}",
            r"\toprule",
            " & ".join(header) + r" \\",
            r"\midrule",
            *lines,
            r"\bottomrule",
            r"\end{tabular}\par\smallskip",
            r"\begin{minipage}{\linewidth}\scriptsize\raggedright",
            *(note + r"\par" for note in notes if note),
            r"\end{minipage}",
            r"\end{table}",
        ]
    )


def _mark(position: int) -> str:
    """Return a footnote's mark: a to z, then aa, bb and so on. A digit would look like an exponent."""
    rounds, letter = divmod(position, len(ascii_lowercase))
    return ascii_lowercase[letter] * (rounds + 1)


def text(plain: str) -> str:
    """Escape plain text for LaTeX."""
    one_line = " ".join(unicodedata.normalize("NFC", plain).split())
    escaped = "".join(map(_character, one_line))
    return re.sub(r"-(?=-)", "-{}", escaped)  # or two hyphens would become a dash


def _character(symbol: str) -> str:
    """Return the LaTeX for one character."""
    if symbol in _SYMBOLS:
        return _SYMBOLS[symbol]
    letter, *accents = list(unicodedata.normalize("NFD", symbol))
    is_printable_ascii = " " <= letter <= "~"
    is_common_latin = ord(symbol) < 0x180  # up to the end of Unicode's block Latin Extended-A
    is_ascii_with_accents = is_printable_ascii and is_common_latin and set(accents) <= set(_ACCENTS)
    if is_ascii_with_accents or symbol in _IN_EVERY_FONT:
        return symbol
    # pdfLaTeX stops at a character that it has no font for, so there it is spelt out, as [U+4E2D].
    # Only the Unicode engines, XeLaTeX and LuaLaTeX, define \Umathchar.
    code = f"{{[}}U+{ord(symbol):04X}{{]}}"
    return rf"\ifdefined\Umathchar {symbol}\else {code}\fi{{}}" if symbol.isprintable() else code
