"""Draw the README's picture from a run of `pacs-adapt`: python -m tools.results.picture RUN PACS

PACS is a folder of style/class/file. The picture shows the test rows' features before and after training.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.manifold import TSNE

from ccl_dist import load
from ccl_dist.core.config_files import load_config
from ccl_dist.runs.run import run

PICTURE = Path(__file__).parents[2] / "docs" / "pacs.png"
COLOURS = ("#0072b2", "#009e73", "#e69f00", "#cc79a7")


def untouched_features(pacs: Path, files: list[Path]) -> np.ndarray:
    with TemporaryDirectory() as out:
        settings = [f"data.path={pacs}", "method=frozen", "eval.report=false", "eval.leakage=false", f"out={out}/run"]
        frozen = run(load_config("pacs-adapt", settings))
        return load(frozen.path).embed(files)


def draw(features: dict[str, np.ndarray], styles: np.ndarray) -> Figure:
    figure = Figure(figsize=(8, 3.9), layout="constrained")
    for axes, (title, x) in zip(figure.subplots(1, 2), features.items(), strict=True):
        points = TSNE(metric="cosine", random_state=0).fit_transform(x)
        for style, colour in zip(np.unique(styles), COLOURS, strict=True):
            axes.scatter(*points[styles == style].T, s=9, color=colour, linewidths=0, label=style.replace("_", " "))
        axes.set(title=title, xticks=[], yticks=[])
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False, markerscale=2)
    return figure


def main() -> None:
    adapted, pacs = map(Path, sys.argv[1:])
    paths = sorted(pacs.glob("*/*/*.*"), key=str)
    files = [paths[row] for row in pd.read_csv(adapted / "split.csv").query("split == 'test'")["row"]]
    features = {"DINOv2, as released": untouched_features(pacs, files), "After adapting": load(adapted).embed(files)}
    draw(features, np.array([file.parts[-3] for file in files])).savefig(PICTURE, dpi=110)


if __name__ == "__main__":
    main()
