"""A table gives the same dataset however it was saved."""

from pathlib import Path

import arff
import numpy as np
import openpyxl
import pyreadstat
import pytest

from ccl_dist.data.summary import summarise
from ccl_dist.report.data import short_form
from tests.helpers import dataset, refused
from tools.synthetic import people

FRAME = people(200).replace({"north": "far north"}).sort_values(["region", "age"], ignore_index=True)
SEXES = {1: "Female", 2: "Male"}


def read(name, *changes):
    return dataset("table", f"data.path={name}", "data.sensitive=sex", "data.label=repaid", *changes)


def worksheet(path, cells):
    FRAME.to_excel(path, index=False)
    book = openpyxl.load_workbook(path)
    for (row, column), value in cells.items():
        book.active.cell(row, column, value)
    book.save(path)


def with_units(path, units):
    header, *rows = FRAME.to_csv(index=False).splitlines()
    Path(path).write_text("\n".join([header, units, *rows]))


def coded():
    return FRAME.assign(sex=FRAME.sex.map({name: code for code, name in SEXES.items()}))


SAVED = {
    "t.arff": lambda path: Path(path).write_text(
        "% Loans\n"
        + arff.dumps(
            {
                "relation": "loans",
                "data": FRAME.values.tolist(),
                "attributes": [
                    (name, "REAL" if name in ("age", "income") else sorted(set(FRAME[name]))) for name in FRAME
                ],
            }
        )
    ),
    "t.dta": lambda path: coded().to_stata(path, write_index=False, value_labels={"sex": SEXES}),
    "new.dta": lambda path: FRAME.to_stata(path, write_index=False, version=118),
    "t.sav": lambda path: pyreadstat.write_sav(coded(), path, variable_value_labels={"sex": SEXES}),
    "spaces.txt": lambda path: FRAME.to_csv(path, sep=" ", index=False),
    "aligned.txt": lambda path: Path(path).write_text(
        FRAME.replace({"far north": '"far north"'}).to_string(index=False)
    ),
    "r.txt": lambda path: FRAME.to_csv(path, sep=" ", index_label=False),
    "merged.xlsx": lambda path: FRAME.set_index(["region", "age"]).to_excel(path),
    "legend.xlsx": lambda path: worksheet(path, {(4, 8): "age", (4, 9): "years", (5, 8): "income", (5, 9): "EUR"}),
    "titled-legend.xlsx": lambda path: worksheet(path, {(1, 7): "key", (2, 7): "age", (3, 7): "income", (3, 8): "=1"}),
    "units.csv": lambda path: with_units(path, "years,EUR,,,"),
    "dashes.csv": lambda path: with_units(path, "-,-,-,,(yes/no)"),
}


@pytest.mark.parametrize("name", SAVED)
def test_it_reads_as_the_plain_csv_does(name):
    FRAME.to_csv("plain.csv", index=False)
    SAVED[name](name)
    found, expected = read(name), read("plain.csv")
    assert (found.groups.names, found.groups.codes.tolist()) == (expected.groups.names, expected.groups.codes.tolist())
    columns = [
        dict(zip(each.preprocessing.features, each.columns, strict=True)) for each in (found.inputs, expected.inputs)
    ]
    np.testing.assert_equal(*({feature.column: values for feature, values in each.items()} for each in columns))


def test_a_first_row_with_gaps_is_still_a_person():
    with_units("t.csv", "-,-,west,Male,yes")
    assert len(read("t.csv").split) == 201


def test_a_formula_without_its_value_is_refused_unless_its_column_is_not_needed():
    worksheet("t.xlsx", {(7, 2): "=1000*30"})
    with refused("uncomputed-formula", "row 7", "'income'"):
        read("t.xlsx")
    assert len(read("t.xlsx", "data.drop=income").split) == 200


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp1251", "Женский Мужской Москва Новосибирск Екатеринбург"),
        ("cp1253", "Γυναίκα Άνδρας Αθήνα Θεσσαλονίκη Πάτρα"),
        ("cp1254", "Erkek Kadın İstanbul Eskişehir Muğla"),  # noqa: RUF001
        ("cp1250", "Kobieta Mężczyzna Łódź Kraków Gdańsk"),
        ("gbk", "女性 男性 北京市海淀区 上海市浦东新区 广东省广州市"),
        ("shift_jis", "女性 男性 東京都千代田区 さいたま市 大阪府大阪市"),
    ],
)
def test_excels_encodings_are_named_and_can_be_overridden(encoding, words):
    spelt = dict(zip(["Female", "Male", *FRAME.region.unique()], words.split(), strict=False))
    FRAME.replace(spelt).to_csv("t.csv", index=False, encoding=encoding)
    assert set((guessed := read("t.csv")).groups.names) == set(words.split()[:2])
    assert Path("t.csv").read_text(guessed.encoding) == Path("t.csv").read_text(encoding)
    assert "Encoding: latin-1" in short_form(summarise(read("t.csv", "data.encoding=latin-1")))
    with refused("wrong-encoding", "ascii", "data.encoding"):
        read("t.csv", "data.encoding=ascii")
