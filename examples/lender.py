"""A lender's table in scikit-learn: a usual model, one that keeps to the four-fifths rule, and an audit of both.

python examples/lender.py loans.csv [--label repaid] [--group sex]
"""

import argparse

import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from ccl_dist import FairClassifier, audit

parser = argparse.ArgumentParser()
parser.add_argument("table")
parser.add_argument("--label", default="repaid")
parser.add_argument("--group", default="sex")
arguments = parser.parse_args()

X = pd.read_csv(arguments.table)
y = X.pop(arguments.label)
group = X.pop(arguments.group)
X, X_test, y, y_test, group, group_test = train_test_split(X, y, group, random_state=0)

one_hot = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
columns = make_column_transformer((one_hot, make_column_selector(dtype_exclude="number")), remainder="passthrough")
pipeline = make_pipeline(columns, HistGradientBoostingClassifier(random_state=0))

# The usual model never sees the group, but other columns stand in for it.
usual = pipeline.fit(X, y)

# The same pipeline, such that each group is approved at least 0.8 times as often as any other, at 95% confidence.
fair = FairClassifier(pipeline, min_impact_ratio=0.8).fit(X, y, sensitive_features=group)
print(fair.certificate_, end="\n\n")

# Neither has seen these rows, and neither needs the group to decide.
decisions = {"usual": usual.predict(X_test), "fair": fair.predict(X_test)}
result = audit(label=y_test, prediction=decisions, group=group_test)
print(result)
