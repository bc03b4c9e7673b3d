"""Read the files of Stata, SPSS and Weka. `STATA`, `SPSS` and `ARFF` tell how each kind of file starts."""

import re
from typing import IO, Any

import pandas as pd

from ccl_dist.core.errors import UserError
from ccl_dist.tables.table import Table, check_shape

STATA = (b"<stata_dta>", *(bytes([release, order, 1]) for release in range(104, 116) for order in (1, 2)))
SPSS = (b"$FL2", b"$FL3")
ARFF = re.compile(r"(\s*%.*\n)*+\s*@relation\s", re.IGNORECASE)


def read_labelled(stream: IO[bytes], origin: str, is_stata: bool, encoding: str | None) -> Table:
    """Read a Stata or SPSS file. A code becomes its label, or a missing value if the file declares it one."""
    import pyreadstat

    read: Any = pyreadstat.read_dta if is_stata else pyreadstat.read_sav
    try:
        metadata = read(stream, metadataonly=True, encoding=encoding)[1]
        check_shape(origin, metadata.number_rows or 0, metadata.number_columns)
        stream.seek(0)
        frame = pd.DataFrame(read(stream, encoding=encoding, output_format="dict")[0]).infer_objects()
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeDecodeError) as error:
        raise UserError(
            f"{origin} cannot be read ({error}). Save it again, or set data.encoding.", code="damaged-file"
        ) from error
    singles = [column for column, kind in metadata.readstat_variable_types.items() if kind == "float"]
    frame = frame.astype(dict.fromkeys(singles, "float32"))  # as it was stored, so that its 0.3 is a rule's 0.3
    for column, labels in metadata.variable_value_labels.items():
        is_labelled = frame[column].isin(labels)
        if is_labelled.any():
            frame[column] = frame[column].astype(object).mask(is_labelled, frame[column].map(labels))
    return _table(frame, origin)


def read_arff(text: str, origin: str) -> Table:
    import arff

    # liac-arff reads no dates, and no tab after a keyword.
    text = re.sub(r"(?im)^(\s*@attribute\s+('.*?'|\".*?\"|\S+)\s+)date\b.*", r"\1string", text)
    text = re.sub(r"(?im)^(\s*@(relation|attribute))\t", r"\1 ", text)
    try:
        content = arff.loads(text)
    except (arff.ArffException, ValueError, TypeError) as error:
        raise UserError(
            f"{origin} is not a whole ARFF file ({_reason(error)}). Correct that line.", code="damaged-file"
        ) from error
    frame = pd.DataFrame(content["data"], columns=[name for name, _ in content["attributes"]])
    nominal = [name for name, kind in content["attributes"] if isinstance(kind, list)]
    return _table(frame.astype(dict.fromkeys(nominal, "category")), origin)


def _reason(error: Exception) -> str:
    """Return an error's message. liac-arff fails to format it if a value has a per cent sign."""
    try:
        return str(error)
    except (ValueError, TypeError):
        return str(getattr(error, "message", "")).replace("%d", str(getattr(error, "line", "?")))


def _table(frame: pd.DataFrame, origin: str) -> Table:
    if not len(frame):
        raise UserError(f"{origin} has no rows. Check that it was saved whole.", code="no-rows")
    check_shape(origin, *frame.shape)
    return Table.of_frame(frame, origin, range(1, len(frame) + 1), unit="row")
