"""Frames and Parquet keep their types, and what training learnt about a column rules when a model predicts."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ccl_dist import UserError
from ccl_dist.core.config import DataConfig
from ccl_dist.data.building import build_dataset
from ccl_dist.data.records import Records
from ccl_dist.tables.reading import read_table
from ccl_dist.tables.table import Table
from tests.helpers import encoded, refused


def learnt(table, **settings):
    table = Table.of_frame(table, "") if isinstance(table, pd.DataFrame) else table
    return build_dataset(Records(table), DataConfig(purpose="cluster", screen=False, **settings)).inputs.preprocessing


def file(text):
    Path("t.csv").write_text(text)
    return read_table(Path("t.csv"))


def values(preprocessing, table):
    """Of the first column, in its own units."""
    number = preprocessing.features[0]
    return (encoded(preprocessing, table)[:, 0].astype(float) * number.scale + number.mean).tolist()


TYPED = pd.DataFrame(
    {
        "code": pd.Categorical(["10", "20", "10", "30"]),
        "count": pd.array([1, None, 3, 4], "Int64"),
        "flag": [True, False, True, True],
        "when": pd.date_range("2020-01-01", periods=4, tz="Europe/Paris"),
        "took": pd.to_timedelta([1, 2, 3, 5], "h"),
        "price": ["$1.50", "$2", "$3", "$1,000"],
    }
)


def test_frames_and_parquet_enter_with_their_types():
    TYPED.to_parquet("t.parquet")
    for table in (TYPED, read_table(Path("t.parquet"))):
        kinds = [feature.kind for feature in learnt(table).features]
        assert kinds == ["category", "number", "category", "date", "duration", "number"]


@pytest.mark.parametrize(
    ("trained", "settings", "new", "expected"),
    [
        ("a,b\n1.5,x\n2.5,x\n", {}, 'a,b\n1.234,"1,2"\n', [1.234]),
        ("a,b\n1.5,x\n2.5,x\n", {}, "a;b\n1.234;1,2\n", [1.234]),
        ("a,b\n1.5,x\n2.5,x\n", {}, "a;b\n2,5;x\n", [2.5]),
        ("a;b\n1,5;x\n2,5;x\n", {}, 'a,b\n"1,234",1.5\n', [1.234]),
        ("a,b\n1,x\n2,x\n", {"decimal": "comma"}, 'a,b\n"1,234",x\n', [1.234]),
        ("a,b\n1,x\n2,x\n", {"missing": ["-999"]}, "a,b\n-999.000,x\n", [1.5]),
        ("a,b\n13/01/1970,x\n14/01/1970,x\n", {}, "a,b\n01/02/1970,x\n", [31]),
        ("a,b\n01/13/1970,x\n01/14/1970,x\n", {}, "a,b\n01/02/1970,x\n", [1]),
    ],
)
def test_the_trained_form_decides_an_ambiguous_cell(trained, settings, new, expected):
    assert values(learnt(file(trained), **settings), file(new)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("trained", "new", "code", "setting", "expected"),
    [
        ("a,b\n1.5,x\n2.5,x\n", "a;b\n1,234;x\n2,5;x\n", "other-decimal-mark", {"decimal": "comma"}, [1.234, 2.5]),
        (
            "a,b\n13/01/1970,x\n14/01/1970,x\n",
            "a,b\n01/02/1970,x\n01/20/1970,x\n",
            "other-date-order",
            {"day_first": False},
            [1, 19],
        ),
    ],
)
def test_a_file_that_contradicts_the_trained_form_is_refused_until_the_user_decides(
    trained, new, code, setting, expected
):
    preprocessing = learnt(file(trained))
    with refused(code, "line 2", f"data.{next(iter(setting))}="):
        encoded(preprocessing, file(new))
    assert values(preprocessing, file(new).read_with(**setting)) == pytest.approx(expected)


CELLS = {
    "a": ["1.234", "1,234", "2,5", "2.5", "7", "", "$1,000.50", "NA"],
    "day": ["01/02/2020", "13/02/2020", "02/13/2020", "2020-03-01", ""],
    "word": ["x", "Y ", "NA", "EU", "", "new"],
    "unused": ["1,2", "1.5", "text"],
}
ROWS = st.tuples(*map(st.sampled_from, CELLS.values()))


@given(st.lists(ROWS, min_size=2, max_size=3), st.sampled_from(["1.5", "1,5", "1"]), st.sampled_from(",;\t"))
def test_other_rows_and_columns_never_change_a_rows_features(rows, trained_cell, separator):
    trained = pd.DataFrame({"a": [trained_cell, "9"], "day": ["20/01/2020", "21/01/2020"], "word": ["x", "y"]})
    preprocessing, frame, found = learnt(trained), pd.DataFrame(rows, columns=list(CELLS)), []
    for company in (frame, frame[:1], frame[::-1][-2:][::-1].assign(unused="x")):
        company.assign(last="x").to_csv("t.csv", sep=separator, index=False)
        try:
            found.append(encoded(preprocessing, read_table(Path("t.csv"), list(trained)))[0].tolist())
        except UserError as error:
            assert "data." in str(error) or "YYYY" in str(error)
    assert all(features == found[0] for features in found)


@pytest.mark.parametrize(
    "dtype", [object, "string", "category", "Float64", "float32", "Sparse[float]", "double[pyarrow]"]
)
def test_a_frames_dtype_does_not_change_its_features(dtype):
    frame = pd.DataFrame({"a": [1.25, np.nan, 3.0, 1000.0], "code": [1.0, 2.0, np.nan, 2.0]})
    preprocessing = learnt(frame, categorical=["code"])
    expected = encoded(preprocessing, Table.of_frame(frame, ""))
    np.testing.assert_array_equal(encoded(preprocessing, Table.of_frame(frame.astype(dtype), "")), expected)


def test_a_stored_number_beside_text_takes_no_mark():
    mixed = Table.of_frame(pd.DataFrame({"a": [1.234, "2,5", "n/a"]}), "")
    assert values(learnt(file("a;b\n1,5;x\n2,5;x\n")), mixed) == pytest.approx([1.234, 2.5, 2])


def test_lines_are_counted_past_blank_rows_and_cells_of_several_lines():
    table = file('a,b,c\n1, "x, ""y""",z\n\n2,"two\nlines",z\n3, "w",z,,\n')
    assert (table.lines.tolist(), table.text("b").to_pylist()) == ([2, 4, 6], ['x, "y"', "two\nlines", "w"])
