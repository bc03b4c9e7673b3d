"""A table of text, and the formats that it is written in. Users' text stays text in each."""

import re
from dataclasses import dataclass

from ccl_dist.console import text_table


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


def markdown_text(text: str) -> str:
    text = " ".join(text.split()).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"([\\`*_|$~#]|(?<=\])[(\[:])", r"\\\1", text)
