"""The LSAC bar passage study (Wightman, 1998), in the extract of Le Quy et al. (2022)."""

from ccl_dist.config import DataConfig
from ccl_dist.data.sources.locate import Dataset, find_file
from ccl_dist.data.sources.records import Records
from ccl_dist.data.tables.reading import read_table

NAME = "law_school_clean.csv"
DATASET = Dataset("Law School", "law_school", "https://github.com/tailequy/fairness_dataset", NAME)


def read(data: DataConfig) -> Records:
    file = find_file(DATASET, data, NAME)
    if file is None:
        raise DATASET.not_found(data)
    table = read_table(file, ["race", "pass_bar"])
    if len(table.columns) > 12:  # the other extracts hold columns that give the label away
        raise DATASET.not_found(data, f"{file} is another extract than {NAME}")
    return Records(table, not_inputs={"pass_bar": "the dataset's outcome"})
