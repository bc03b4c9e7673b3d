"""Communities and Crime (Redmond), the unnormalised release, whose shares are real percentages."""

import numpy as np

from ccl_dist.config import DataConfig
from ccl_dist.data.sources.headless import read_headless
from ccl_dist.data.sources.locate import Dataset, Download, find_or_download
from ccl_dist.data.sources.records import Records
from ccl_dist.data.tables.numbers import require_numbers
from ccl_dist.data.tables.table import Table

HOME = "https://archive.ics.uci.edu/ml/machine-learning-databases/00211/"
DATASET = Dataset("Communities and Crime", "crime", HOME, "CommViolPredUnnormalizedData.txt")
DOWNLOAD = Download(HOME + DATASET.layout, "a2359cfb8154c24f49c7cc64cfea01d9b5c33b9edcf48840a62f8fdcb3e1666f")

IDENTIFIERS = ["communityname", "state", "county", "community", "fold"]
FEATURES = """population householdsize racepctblack racePctWhite racePctAsian racePctHisp agePct12t21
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
OUTCOMES = [*(crime + end for crime in _CRIMES for end in ("", "PerPop")), "ViolentCrimesPerPop", "nonViolPerPop"]


def read(data: DataConfig) -> Records:
    file = find_or_download(DATASET, data, DOWNLOAD)
    hint = "The normalised release, with 128, has lost the percentages that define the groups. "
    frame = read_headless(file, IDENTIFIERS + FEATURES + OUTCOMES, ",", hint)
    table = Table.of_frame(frame, str(file), frame.index)
    white, black, asian, hispanic, violent = (
        require_numbers(table, column, "Download the file again.")
        for column in ("racePctWhite", "racepctblack", "racePctAsian", "racePctHisp", "ViolentCrimesPerPop")
    )
    frame = frame.assign(
        race=np.where(white / 5 < black + asian + hispanic, "other", "white"),
        violent_crime=np.where(violent < np.nanmedian(violent), "low", "high"),
    )
    # Sparse columns go, not incomplete rows, or five rows in six would be lost.
    sparse = [column for column in FEATURES if (frame[column] == "?").mean() > 0.5]
    not_inputs = (
        dict.fromkeys(IDENTIFIERS, "an identifier")
        | dict.fromkeys(sparse, "mostly missing")
        | dict.fromkeys([*OUTCOMES, "violent_crime"], "a crime outcome")
    )
    records = Records(Table.of_frame(frame, str(file), frame.index), not_inputs=not_inputs)
    return records.keep(~np.isnan(violent), "no violent crime rate")
