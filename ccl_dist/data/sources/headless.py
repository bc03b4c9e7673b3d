"""The UCI repository's files, which have a fixed layout and no header."""

from collections.abc import Sequence

import pandas as pd

from ccl_dist.data.files import File
from ccl_dist.data.tables.reading import refuse_web_page
from ccl_dist.errors import UserError


def read_headless(file: File, names: Sequence[str], separator: str | None, hint: str = "") -> pd.DataFrame:
    """Text cells, indexed by line number. Blank lines and `|` comments are no rows."""
    with file.open() as stream:
        content = stream.read()
    refuse_web_page(content, file)
    rows = {}
    for number, line in enumerate(content.decode("utf-8-sig", errors="replace").splitlines(), start=1):
        if line.strip() and not line.startswith("|"):
            rows[number] = [cell.strip() for cell in line.split(separator)]
            if len(rows[number]) != len(names):
                raise UserError(
                    f"{file}, line {number} has {len(rows[number])} cells, and the publisher's file has {len(names)}. "
                    f"{hint}Download it again, or read your own version with the `table` preset."
                )
    if not rows:
        raise UserError(f"{file} is empty. Download it again.")
    return pd.DataFrame(list(rows.values()), index=list(rows), columns=names)
