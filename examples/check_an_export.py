"""Reproduce a run's figures from its export, with no part of ccl-dist.

    ccl train pacs-adapt data.path=PACS out=run
    ccl export run --out fairer-dinov2 --format transformers
    python examples/check_an_export.py fairer-dinov2 PACS run/split.csv

PACS is a folder of style/class/file. The rows of split.csv are those files in the order of their paths.
"""

import csv
import sys
from pathlib import Path

from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, log_loss
from sklearn.neighbors import NearestNeighbors
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from transformers import AutoImageProcessor, AutoModel
from transformers.image_utils import load_image

export, folder, split_file = sys.argv[1:]
model = AutoModel.from_pretrained(export).requires_grad_(False)
processor = AutoImageProcessor.from_pretrained(export)
paths = sorted(Path(folder).glob("*/*/*.*"), key=str)
with Path(split_file).open() as file:
    lines = list(csv.DictReader(file))


def embed(path):
    """Return an image's features: the class token beside the mean of the patches."""
    tokens = model(**processor(load_image(str(path)), return_tensors="pt")).last_hidden_state[0]
    return tokens[0].tolist() + tokens[1:].mean(dim=0).tolist()


def rows_of(split):
    """Return the features, classes and styles of the images in one split."""
    chosen = [paths[int(line["row"])] for line in lines if line["split"] == split]
    features = [embed(path) for path in chosen]
    classes = [path.parts[-2] for path in chosen]
    styles = [path.parts[-3] for path in chosen]
    return features, classes, styles


# The accuracy is that of the logistic regression with the least validation loss.
x_train, y_train, _ = rows_of("train")
x_val, y_val, _ = rows_of("val")
x_test, y_test, styles = rows_of("test")

heads = [make_pipeline(StandardScaler(), LogisticRegression(C=c, max_iter=1000)) for c in (0.001, 0.01, 0.1, 1, 10)]
for head in heads:
    head.fit(x_train, y_train)
best = min(heads, key=lambda head: log_loss(y_val, head.predict_proba(x_val), labels=head.classes_))
accuracy = accuracy_score(y_test, best.predict(x_test))

# The robustness index asks whether an image's neighbours share its class or its style.
by_class = by_style = 0
nearest = NearestNeighbors(n_neighbors=15, metric="cosine").fit(x_test).kneighbors(return_distance=False)
for row, neighbours in enumerate(nearest):
    for other in neighbours:
        same_class = y_test[other] == y_test[row]
        same_style = styles[other] == styles[row]
        by_class += same_class and not same_style
        by_style += same_style and not same_class
robustness_index = by_class / (by_class + by_style)

print(f"accuracy {accuracy:.1%}, robustness index {robustness_index:.3f}")
