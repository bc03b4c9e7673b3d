"""Statlog German Credit (Hofmann, 1994)."""

from ccl_dist.config import DataConfig
from ccl_dist.data.sources.headless import read_headless
from ccl_dist.data.sources.locate import Dataset, Download, find_or_download
from ccl_dist.data.sources.records import Records
from ccl_dist.data.tables.table import Table

HOME = "https://archive.ics.uci.edu/ml/machine-learning-databases/statlog/german/"
DATASET = Dataset("German Credit", "german", HOME, "german.data")
DOWNLOAD = Download(HOME + "german.data", "b21f3d81db8071257d5ff1deaeba1fd4303b62712e6fcc9715c7a86202cb5871")
COLUMNS = """checking_account months credit_history purpose amount savings employed_since instalment_rate
status_and_sex other_debtors resident_since property age other_plans housing credits job dependants telephone
foreign_worker credit""".split()


def read(data: DataConfig) -> Records:
    file = find_or_download(DATASET, data, DOWNLOAD)
    frame = read_headless(file, COLUMNS, None)
    frame["credit"] = frame["credit"].replace({"1": "good", "2": "bad"})
    return Records(Table.of_frame(frame, str(file), frame.index), not_inputs={"credit": "the dataset's outcome"})
