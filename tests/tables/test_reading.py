"""Files as people save them give the result of a clean one, or a message that names the cause."""

import csv
import gzip
import io
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ccl_dist.data.summary import summarise
from ccl_dist.tables import inference, table
from ccl_dist.tables.categories import read_categories
from ccl_dist.tables.dates import read_dates
from ccl_dist.tables.numbers import read_known_numbers, require_numbers
from ccl_dist.tables.reading import read_table
from ccl_dist.tables.table import Table
from tests.helpers import assert_reported, dataset, refused
from tools.synthetic import people

OWN = ["table", "data.path=t.csv", "data.sensitive=sex", "data.label=repaid"]
WORDS = ["None", "café", "a, b", "x; y", 'said "so"', "50%", "two words"]
NUMBERS = {
    "plain": lambda x: f"{x:.2f}",
    "thousands": lambda x: f"{x:,.2f}",
    "comma": lambda x: f"{x:.2f}".replace(".", ","),
    "german": lambda x: f"{x:,.2f}".translate(str.maketrans(",.", ".,")),
    "french": lambda x: f"{x:,.2f} €".translate(str.maketrans(",.", "\xa0,")),
    "swiss": lambda x: f"{x:,.2f}".replace(",", "'"),
    "accounts": lambda x: f"${x:,.2f}" if x >= 0 else f"(${-x:,.2f})",
    "scientific": lambda x: f"{x:.10E}",
}
FORMS = st.fixed_dictionaries(
    {
        "kind": st.sampled_from([",", ";", "\t", "|", "xlsx", "parquet"]),
        "encoding": st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
        "newline": st.sampled_from(["\n", "\r\n", "\r"]),
        "number": st.sampled_from(list(NUMBERS)),
        "date": st.sampled_from(
            ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d %b %Y", "%B %d, %Y", "%Y-%m-%d 00:00:00"]
        ),
        "missing": st.sampled_from(["", "?", "NA", "N/A", "null", "#N/A"]),
        **dict.fromkeys(["title", "blanks", "spaces", "cases", "repeats", "quoted", "gzip"], st.booleans()),
    }
)


def random_table(seed):
    frame, rng = people(60, seed), np.random.default_rng(seed)
    return frame.assign(
        balance=pd.Series(rng.normal(0, 1e6, 60).round(2)).mask(rng.random(60) < 0.2),
        word=pd.Series(rng.choice(WORDS, 60)).mask(rng.random(60) < 0.2),
        joined=pd.Timestamp("2015-01-01") + pd.to_timedelta(rng.integers(3000, size=60), "D"),
    )


def save(frame, form, path):
    if form["kind"] == "parquet":
        return frame.to_parquet(path)

    def spelt(value, row):
        if pd.isna(value):
            return form["missing"]
        if form["kind"] == "xlsx" and not isinstance(value, str):
            return value
        if isinstance(value, pd.Timestamp):
            return value.strftime(form["date"])
        text = NUMBERS[form["number"]](value) if isinstance(value, float) else str(value)
        text = text.upper() if form["cases"] and row % 7 == 0 and value in ("Male", "Female", "yes", *WORDS) else text
        return f" {text}  " if form["spaces"] and row % 3 == 0 else text

    header = [f"{name} " if form["spaces"] else name for name in frame]
    rows = [header, *([spelt(value, i) for value in row] for i, row in enumerate(frame.itertuples(index=False)))]
    rows[30:30] = [header] * form["repeats"] + [[], [""] * len(header)] * form["blanks"]
    rows[:0] = [["Loans, by customer"], ["Exported:", "today"], []] * form["title"]
    if form["kind"] == "xlsx":
        return pd.DataFrame([row + [None] * (len(header) - len(row)) for row in rows]).to_excel(
            path.open("wb"), header=False, index=False, engine="openpyxl"
        )
    quoting = csv.QUOTE_ALL if form["quoted"] else csv.QUOTE_MINIMAL
    csv.writer(
        text := io.StringIO(), delimiter=form["kind"], lineterminator=form["newline"], quoting=quoting
    ).writerows(rows)
    content = text.getvalue().encode(form["encoding"])
    return path.write_bytes(gzip.compress(content) if form["gzip"] else content)


@settings(max_examples=80)
@given(st.integers(0, 1000), FORMS)
def test_any_form_of_a_table_reads_back_equal(seed, form):
    frame = random_table(seed)
    frame.to_csv("clean.csv", index=False)
    save(frame, form, Path("t.csv"))
    named = form["encoding"] if (form["encoding"], form["kind"]) == ("cp1252", "|") else None  # é| is Chinese too
    clean, messy = dataset(*OWN, "data.path=clean.csv"), dataset(*OWN, f"data.encoding={named or ''}")
    cells = read_table(Path("t.csv"), encoding=named)
    assert messy.fingerprints == clean.fingerprints
    assert messy.groups.names == ("Female", "Male")
    np.testing.assert_array_equal(require_numbers(cells, "balance", ""), frame.balance)
    np.testing.assert_array_equal(read_dates(cells, "joined").days, (frame.joined - pd.Timestamp(0)).dt.days)


def table_of(text):
    Path("t.csv").write_text(text)
    return read_table(Path("t.csv"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('a,b\n"1,234",x\n"12,000",x\n', [1234, 12000]),
        ("a,b\n1.234,x\n12.000,x\n", [1.234, 12]),
        ("a;b\n1.234;0,5\n12.000;1\n", [1234, 12000]),
        ("a;b\n1,234;0,5\n12,000;1\n", [1.234, 12]),
        ("a,b\n12%,x\n\u22123,x\n-,x\n+.5,x\n", [0.12, -3, np.nan, 0.5]),
        ('a,b\n"12,34,567",x\n1 234 567,x\n', [1234567, 1234567]),
        ("a,b\n\uff11\uff12\uff0e\uff15,x\n3,x\n", [12.5, 3]),
        ('a,b,c\n1,"12 Main St\nSpringfield, IL, 62701",x\n2,y,x\n', [1, 2]),
        ("sep=;\na;b\n1;x\n2;x\nTotal;\nSource: a survey\n", [1, 2]),
        ("a,b,a,\n1,x,1,\n2,x,2,\n", [1, 2]),
    ],
)
def test_numbers_are_read_from_the_evidence(text, expected):
    np.testing.assert_array_equal(require_numbers(table_of(text), "a", ""), expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a;b\n1.234;x\n12.000;x\n", ["which-decimal-mark", "line 2", "'1.234'", "data.decimal"]),
        ("a\tb\n1,250\tx\n2,000\tx\n", ["which-decimal-mark", "data.decimal"]),
        ("a;b\n1.5;x\n2,5;x\n", ["mixed-decimal-marks"]),
        ("a,b\n1,x\n2,x,y\n3,x\n", ["ragged-row", "line 3", "3 cells"]),
        ("a,b,c\n1,x,y\n2,x,y\n3,x", ["ragged-row", "line 4", "2 cells"]),
        ('a,b,c\n1,x,y\n2,"x,y\n3,x,y\n4,x,y\n', ["stray-quote", "line 3"]),
        ("a,b,a\n1,x,2\n2,x,2\n", ["repeated-column", "'a'"]),
        ("a,b\n1,x\ninf,x\n", ["not-a-number", "line 3", "'inf'"]),
        ("a,b\n", ["no-rows"]),
        ("", ["no-rows"]),
        ("<!DOCTYPE html><html>", ["web-page"]),
    ],
)
def test_what_is_ambiguous_or_broken_is_refused(text, expected):
    with refused(*expected):
        require_numbers(table_of(text), "a", "")


def test_the_order_of_day_and_month_is_never_guessed():
    cells = table_of("a,b\n01/02/2024,x\n03/04/2024,x\n")
    with refused("which-date-order", "line 2", "'01/02/2024'", "data.day_first"):
        read_dates(cells, "a")
    assert [np.diff(read_dates(cells.read_with(day_first=first), "a").days) for first in (True, False)] == [62, 62]
    assert (
        read_dates(cells.read_with(day_first=True), "a").days[0]
        - read_dates(cells.read_with(day_first=False), "a").days[0]
        == 30
    )


def test_a_stored_number_keeps_its_point_beside_text_with_commas():
    frame = pd.DataFrame({"a": [1.234, 20.5], "b": ["0,5", "1,5"]})[:1]
    frame.to_parquet("t.parquet")
    frame.to_excel("t.xlsx", index=False)
    for cells in (table.Table.of_frame(frame, ""), read_table(Path("t.parquet")), read_table(Path("t.xlsx"))):
        assert read_known_numbers(cells, "a", "comma").values == [1.234]


def test_a_sentinel_is_missing_however_many_zeros_it_has():
    cells = table_of("a;b\n-999,00;x\n-999;x\n1,5;x\n").read_with(missing=["-999"])
    np.testing.assert_array_equal(require_numbers(cells, "a", ""), [np.nan, np.nan, 1.5])


@pytest.mark.parametrize("form", ["%d/%m/%y", "%d-%b-%y", "%m/%d/%y 0:00"])
def test_two_digit_years_fall_in_a_fixed_window(form):
    dates = pd.to_datetime(["1965-03-25", "2021-07-14"])
    days = read_dates(table_of("a,b\n" + "".join(f"{date:{form}},x\n" for date in dates)), "a").days
    assert days.tolist() == (dates - pd.Timestamp(0)).days.tolist()


def test_spellings_of_one_category_are_merged():
    found = read_categories(table_of("a,b\nMale,1\nMale,1.0\nmale.,01\n\uff2dALE ,1\nFemale,2\n"), "a")
    assert (found.names, found.codes.tolist()) == (("Female", "Male"), [1, 1, 1, 1, 0])


def test_na_is_missing_until_declared_real_and_none_is_a_category():
    cells = table_of("one,other,ill\nNA,NY,None\nNY,NA,flu\nCA,DE,flu\n")
    assert [read_categories(cells, name).names for name in cells.columns] == [
        ("CA", "NY"),
        ("DE", "NY"),
        ("flu", "None"),
    ]
    assert read_categories(cells.read_with(not_missing=["NA"]), "one").names == ("CA", "NA", "NY")
    with refused("doubtful-missing", "data.not_missing=None", "data.missing=None"):
        read_categories(cells, "ill", strict=True)
    assert read_categories(cells.read_with(missing=["None"]), "ill", strict=True).names == ("flu",)


def test_a_workbook_with_two_tables_needs_a_choice():
    with pd.ExcelWriter("t.xlsx") as book:
        pd.DataFrame({"notes": ["read me"]}).to_excel(book, sheet_name="About", index=False)
        for year in (1, 2):
            people(100 * year).to_excel(book, sheet_name=f"Year {year}", index=False)
    with refused("which-worksheet", "data.worksheet"):
        dataset(*OWN, "data.path=t.xlsx")
    assert len(dataset(*OWN, "data.path=t.xlsx", "data.worksheet=Year 2").split) == 200


@pytest.mark.parametrize(
    ("module", "limit", "expected"),
    [
        (table, "MAX_ROWS", ["too-many-rows", "3 rows"]),
        (table, "MAX_COLUMNS", ["too-many-columns", "limit is 3"]),
        (inference, "MAX_CATEGORIES", ["too-many-categories", "'region'"]),
    ],
)
def test_input_past_a_limit_is_refused(module, limit, expected, monkeypatch):
    people(100).to_csv("t.csv", index=False)
    monkeypatch.setattr(module, limit, 3)
    with refused(*expected):
        dataset(*OWN)


def test_check_warns_of_what_would_spoil_a_run():
    frame = people(800)
    frame.loc[:9, "sex"] = "Other"
    frame = frame.assign(
        customer_id=range(800), verdict=frame.repaid.str[0], title=np.where(frame.sex == "Male", "Mr", "Ms")
    )
    frame.to_csv("t.csv")
    summary = summarise(dataset(*OWN))
    assert_reported(summary["warnings"], "tiny-groups", "'Other'")
    assert_reported(summary["warnings"], "identifier", "'customer_id'")
    assert_reported(summary["warnings"], "label-leak", "by 'verdict'.")
    assert_reported(summary["warnings"], "copy-of-attribute", "'title'")
    assert summary["proxies"][0]["column"] != "title"
    roles = {column["name"]: column["role"] for column in summary["columns"]}
    assert (
        roles.items()
        >= {"unnamed column 1": "left out", "age": "number", "region": "category", "repaid": "label"}.items()
    )


def test_the_text_of_any_rows_is_trimmed_whatever_the_other_rows_hold():
    rng = np.random.default_rng(0)
    for _ in range(50):
        cells = rng.choice(["a", "", " b", "c\xa0", "\td"], size=6, p=[0.6, 0.1, 0.1, 0.1, 0.1]).tolist()
        start, count = rng.integers(4, size=2)
        column = pd.Series(pd.arrays.ArrowStringArray(pa.array(cells, pa.large_string())[start:]))
        text = Table.of_frame(column.to_frame("x"), "a frame").head(count).text("x")
        assert text.to_pylist() == [cell.strip() for cell in cells[start : start + count]]
