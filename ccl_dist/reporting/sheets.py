"""A table of text, and the formats that it is written in. Users' text stays text in each."""

import re
from dataclasses import dataclass

from ccl_dist.console import text_table

_LATEX = {
    **{symbol: "\\" + symbol for symbol in "&%$#_{}"},
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "\\": r"\textbackslash{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
}


@dataclass(frozen=True)
class Sheet:
    caption: str
    header: list[str]
    rows: list[list[str]]

    def text(self) -> str:
        return f"{self.caption}\n{text_table(self.header, self.rows)}"

    def markdown(self) -> str:
        rows = [[*map(markdown_text, row)] for row in (self.header, *self.rows)]
        rows.insert(1, ["---"] * len(self.header))
        return f"{markdown_text(self.caption)}\n\n" + "\n".join(f"| {' | '.join(row)} |" for row in rows)

    def latex(self) -> str:
        header, *rows = (" & ".join(map(latex_text, row)) + r" \\" for row in (self.header, *self.rows))
        return "\n".join(
            [
                r"\begin{table}",
                r"\centering\footnotesize",
                rf"\caption{{{latex_text(self.caption)}}}",
                rf"\begin{{tabular}}{{l{'r' * (len(self.header) - 1)}}}",
                *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
                r"\end{tabular}",
                r"\end{table}",
            ]
        )


def markdown_text(text: str) -> str:
    text = " ".join(text.split()).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"([\\`*_|$~#]|(?<=\])[(\[:])", r"\\\1", text)


def latex_text(text: str) -> str:
    return "".join(_LATEX.get(symbol, symbol) for symbol in " ".join(text.split()))
