"""The published tables, as their publishers hand them out."""

import numpy as np
import pandas as pd

from ccl_dist.core.arrays import Floats
from ccl_dist.core.config import DataConfig
from ccl_dist.data.published import Publication, read_headless
from ccl_dist.data.records import Records
from ccl_dist.tables.numbers import require_numbers
from ccl_dist.tables.reading import read_table
from ccl_dist.tables.splits import Split
from ccl_dist.tables.table import Table

UCI = "https://archive.ics.uci.edu/ml/machine-learning-databases/"
ADULT = Publication("Adult", "adult", UCI + "adult/", "adult.data and adult.test")
COMPAS = Publication("COMPAS", "compas", "https://github.com/propublica/compas-analysis", "compas-scores-two-years.csv")
CRIME = Publication("Communities and Crime", "crime", UCI + "00211/", "CommViolPredUnnormalizedData.txt")
GERMAN = Publication("German Credit", "german", UCI + "statlog/german/", "german.data")
LAW_SCHOOL = Publication(
    "Law School", "law_school", "https://github.com/tailequy/fairness_dataset", "law_school_clean.csv"
)
PROPUBLICA = "https://raw.githubusercontent.com/propublica/compas-analysis/bafff5da3f2e45eca6c2d5055faad269defd135a/"
CHECKSUMS = {
    "adult.data": "5b00264637dbfec36bdeaab5676b0b309ff9eb788d63554ca0a249491c86603d",
    "adult.test": "a2a9044bc167a35b2361efbabec64e89d69ce82d9790d2980119aac5fd7e9c05",
    COMPAS.layout: "c451db85908b2f7fef1d83203bedf6b71ecda0d5af468d82ae62178f91d0cc7d",
    CRIME.layout: "a2359cfb8154c24f49c7cc64cfea01d9b5c33b9edcf48840a62f8fdcb3e1666f",
    GERMAN.layout: "b21f3d81db8071257d5ff1deaeba1fd4303b62712e6fcc9715c7a86202cb5871",
}

ADULT_COLUMNS = """age workclass fnlwgt education education-num marital-status occupation relationship race sex
capital-gain capital-loss hours-per-week native-country income""".split()
COMPAS_INPUTS = "sex age race juv_fel_count juv_misd_count juv_other_count priors_count c_charge_degree".split()
COMPAS_FILTERS = ["days_b_screening_arrest", "is_recid"]
GERMAN_COLUMNS = """checking_account months credit_history purpose amount savings employed_since instalment_rate
status_and_sex other_debtors resident_since property age other_plans housing credits job dependants telephone
foreign_worker credit""".split()
CRIME_IDENTIFIERS = ["communityname", "state", "county", "community", "fold"]
CRIME_FEATURES = """population householdsize racepctblack racePctWhite racePctAsian racePctHisp agePct12t21
agePct12t29 agePct16t24 agePct65up numbUrban pctUrban medIncome pctWWage pctWFarmSelf pctWInvInc
pctWSocSec pctWPubAsst pctWRetire medFamInc perCapInc whitePerCap blackPerCap indianPerCap
AsianPerCap OtherPerCap HispPerCap NumUnderPov PctPopUnderPov PctLess9thGrade PctNotHSGrad
PctBSorMore PctUnemployed PctEmploy PctEmplManu PctEmplProfServ PctOccupManu PctOccupMgmtProf
MalePctDivorce MalePctNevMarr FemalePctDiv TotalPctDiv PersPerFam PctFam2Par PctKids2Par
PctYoungKids2Par PctTeen2Par PctWorkMomYoungKids PctWorkMom NumIlleg PctIlleg NumImmig
PctImmigRecent PctImmigRec5 PctImmigRec8 PctImmigRec10 PctRecentImmig PctRecImmig5 PctRecImmig8
PctRecImmig10 PctSpeakEnglOnly PctNotSpeakEnglWell PctLargHouseFam PctLargHouseOccup
PersPerOccupHous PersPerOwnOccHous PersPerRentOccHous PctPersOwnOccup PctPersDenseHous
PctHousLess3BR MedNumBR HousVacant PctHousOccup PctHousOwnOcc PctVacantBoarded PctVacMore6Mos
MedYrHousBuilt PctHousNoPhone PctWOFullPlumb OwnOccLowQuart OwnOccMedVal OwnOccHiQuart
OwnOccQrange RentLowQ RentMedian RentHighQ RentQrange MedRent MedRentPctHousInc MedOwnCostPctInc
MedOwnCostPctIncNoMtg NumInShelters NumStreet PctForeignBorn PctBornSameState PctSameHouse85
PctSameCity85 PctSameState85 LemasSwornFT LemasSwFTPerPop LemasSwFTFieldOps LemasSwFTFieldPerPop
LemasTotalReq LemasTotReqPerPop PolicReqPerOffic PolicPerPop RacialMatchCommPol PctPolicWhite
PctPolicBlack PctPolicHisp PctPolicAsian PctPolicMinor OfficAssgnDrugUnits NumKindsDrugsSeiz
PolicAveOTWorked LandArea PopDens PctUsePubTrans PolicCars PolicOperBudg LemasPctPolicOnPatr
LemasGangUnitDeploy LemasPctOfficDrugUn PolicBudgPerPop""".split()
_CRIMES = "murders rapes robberies assaults burglaries larcenies autoTheft arsons".split()
CRIME_OUTCOMES = [*(crime + end for crime in _CRIMES for end in ("", "PerPop")), "ViolentCrimesPerPop", "nonViolPerPop"]


def read_adult(data: DataConfig) -> Records:
    """Read UCI Adult (Becker and Kohavi, 1996) in its official split, less incomplete rows: 30,162 and 15,060 rows."""
    names = "adult.data", "adult.test"
    if data.path and data.path.name in names:
        data = data.model_copy(update={"path": data.path.parent})  # the other half lies beside it
    files = [ADULT.fetched(data, ADULT.home + name, CHECKSUMS[name]) for name in names]
    train, test = (read_headless(file, ADULT_COLUMNS, separator=",") for file in files)
    frame = pd.concat([train, test])
    frame["income"] = frame["income"].str.rstrip(".")  # the test file's labels end in a full stop
    records = Records(
        Table.of_frame(frame, f"{files[0]} and {files[1].base_name}"),
        split=np.repeat([Split.TRAIN, Split.TEST], [len(train), len(test)]).astype(np.int8),
        not_inputs={"income": "the dataset's outcome"},
    )
    return records.keep((frame != "?").all(axis=1), "a value is missing")


def read_compas(data: DataConfig) -> Records:
    """Read COMPAS (Angwin, Larson, Mattu and Kirchner, 2016): 5,278 rows of two groups, after ProPublica's filter."""
    file = COMPAS.fetched(data, PROPUBLICA + COMPAS.layout, CHECKSUMS[COMPAS.layout])
    table = read_table(file, COMPAS_INPUTS)
    for column in COMPAS_INPUTS + COMPAS_FILTERS:
        table.require(column, "which ProPublica's file has")
    others = [column for column in table.columns if column not in COMPAS_INPUTS]
    records = Records(table, not_inputs=dict.fromkeys(others, "names a person, repeats an input or leaks the label"))
    days = _numbers(table, "days_b_screening_arrest")
    recidivism = _numbers(table, "is_recid")  # -1 where ProPublica found no case
    records = records.keep((np.abs(days) <= 30) & (recidivism != -1), "no arrest within 30 days of the screening")
    return records.keep(records.table["race"].isin(["African-American", "Caucasian"]), "in neither of the two groups")


def read_crime(data: DataConfig) -> Records:
    """Read Communities and Crime (Redmond): 1,994 labelled rows of the unnormalised release, which has real shares.

    Two columns are added. `race` is "white" where white people outnumber black, Asian and Hispanic people together by
    five to one or more. `violent_crime` is "high" where the rate of violent crimes is at least the median.
    """
    file = CRIME.fetched(data, CRIME.home + CRIME.layout, CHECKSUMS[CRIME.layout])
    hint = "The normalised release, with 128, has lost the percentages that define the groups. "
    frame = read_headless(file, CRIME_IDENTIFIERS + CRIME_FEATURES + CRIME_OUTCOMES, separator=",", hint=hint)
    table = Table.of_frame(frame, str(file), lines=frame.index)
    white = _numbers(table, "racePctWhite")
    black = _numbers(table, "racepctblack")
    asian = _numbers(table, "racePctAsian")
    hispanic = _numbers(table, "racePctHisp")
    violent = _numbers(table, "ViolentCrimesPerPop")
    frame = frame.assign(
        race=np.where(white / 5 < black + asian + hispanic, "other", "white"),
        violent_crime=np.where(violent < np.nanmedian(violent), "low", "high"),
    )
    # Sparse columns are left out. Leaving out incomplete rows instead would lose five rows in six.
    sparse = [column for column in CRIME_FEATURES if (frame[column] == "?").mean() > 0.5]
    not_inputs = (
        dict.fromkeys(CRIME_IDENTIFIERS, "an identifier")
        | dict.fromkeys(sparse, "mostly missing")
        | dict.fromkeys([*CRIME_OUTCOMES, "violent_crime"], "a crime outcome")
    )
    records = Records(Table.of_frame(frame, str(file), lines=frame.index), not_inputs=not_inputs)
    return records.keep(~np.isnan(violent), "no violent crime rate")


def read_german(data: DataConfig) -> Records:
    """Read Statlog German Credit (Hofmann, 1994)."""
    file = GERMAN.fetched(data, GERMAN.home + GERMAN.layout, CHECKSUMS[GERMAN.layout])
    frame = read_headless(file, GERMAN_COLUMNS, separator=None)
    frame["credit"] = frame["credit"].replace({"1": "good", "2": "bad"})
    return Records(Table.of_frame(frame, str(file), lines=frame.index), not_inputs={"credit": "the dataset's outcome"})


def read_law_school(data: DataConfig) -> Records:
    """Read the LSAC bar passage study (Wightman, 1998).

    These are the 20,798 rows of Le Quy et al. (2022), and not the file that the CCL paper used.
    """
    file = LAW_SCHOOL.file(data, LAW_SCHOOL.layout)
    if file is None:
        raise LAW_SCHOOL.not_found(data)
    table = read_table(file, ["race", "pass_bar"])
    if len(table.columns) > 12:  # the other extracts hold columns that give the label away
        raise LAW_SCHOOL.not_found(data, f"{file} is another extract than {LAW_SCHOOL.layout}")
    return Records(table, not_inputs={"pass_bar": "the dataset's outcome"})


def _numbers(table: Table, column: str) -> Floats:
    return require_numbers(table, column, "Download the file again.")
