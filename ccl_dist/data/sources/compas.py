"""COMPAS (Angwin, Larson, Mattu and Kirchner, 2016), with ProPublica's filter and its two largest groups."""

import numpy as np

from ccl_dist.config import DataConfig
from ccl_dist.data.sources.locate import Dataset, Download, find_or_download
from ccl_dist.data.sources.records import Records
from ccl_dist.data.tables.numbers import require_numbers
from ccl_dist.data.tables.reading import read_table

HOME = "https://github.com/propublica/compas-analysis"
DATASET = Dataset("COMPAS", "compas", HOME, "compas-scores-two-years.csv")
DOWNLOAD = Download(
    "https://raw.githubusercontent.com/propublica/compas-analysis/bafff5da3f2e45eca6c2d5055faad269defd135a/"
    "compas-scores-two-years.csv",
    "c451db85908b2f7fef1d83203bedf6b71ecda0d5af468d82ae62178f91d0cc7d",
)
INPUTS = "sex age race juv_fel_count juv_misd_count juv_other_count priors_count c_charge_degree".split()
FILTERS = ["days_b_screening_arrest", "is_recid"]


def read(data: DataConfig) -> Records:
    table = read_table(find_or_download(DATASET, data, DOWNLOAD), INPUTS)
    for column in INPUTS + FILTERS:
        table.require(column, "which ProPublica's file has")
    others = [column for column in table.columns if column not in INPUTS]
    records = Records(table, not_inputs=dict.fromkeys(others, "names a person, repeats an input or leaks the label"))
    days, recidivism = (require_numbers(table, column, "Download the file again.") for column in FILTERS)
    records = records.keep((np.abs(days) <= 30) & (recidivism != -1), "no arrest within 30 days of the screening")
    return records.keep(records.table["race"].isin(["African-American", "Caucasian"]), "in neither of the two groups")
