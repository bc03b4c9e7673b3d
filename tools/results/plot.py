"""The README's figure: what each step does to the gap and to the accuracy, on each dataset."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from ccl_dist.reporting import plots
from tools.results import figures
from tools.results.plan import as_published, find

ROWS = {
    "Tinted digits": ("demo", "eo"),
    "Adult": ("adult", "dp"),
    "COMPAS": ("compas", "dp"),
    "German": ("german", "dp"),
    "Crime": ("crime", "dp"),
    "Law School": ("law-school", "dp"),
    "UTKFace": ("utkface", "eo"),
    "CelebA, attractive": ("celeba", "eo"),
}
SERIES = {"SimCLR": "simclr", "CCL": "ccl", "the -fair preset": "ccl-align"}


def draw(path: Path) -> None:
    with plots.house_style():
        figure = Figure((8, 3.8), layout="constrained")
        left, right = figure.subplots(1, 2, sharey=True)
        for offset, (name, method), style in zip((-0.22, 0, 0.22), SERIES.items(), plots.styles(), strict=False):
            points = []
            for study, gap in ROWS.values():
                fair = find(study, "ccl-align")
                each = fair if method == fair.method else as_published(study, method)
                aim = "balanced_accuracy" if fair.config(0).eval.balanced else "accuracy"
                points.append([figures.mean(each, metric, budget=each is fair) for metric in (gap, aim)])
            for axes, estimates, scale in zip((left, right), zip(*points, strict=True), (1, 100), strict=True):
                x, error = plots.bars(estimates, scale)
                axes.errorbar(
                    x, np.arange(len(ROWS)) + offset, xerr=error, ls="", ms=4, elinewidth=1, label=name, **style
                )
        left.set_yticks(range(len(ROWS)), [f"{name} ({gap})" for name, (_, gap) in ROWS.items()])
        left.set(xlabel="gap between the groups (lower is fairer)", xlim=(0, None), ylim=(len(ROWS) - 0.5, -0.5))
        right.set(xlabel="accuracy % (Crime, Law School: balanced)")
        figure.legend(*left.get_legend_handles_labels(), loc="outside upper center", ncols=3)
        figure.savefig(path, dpi=130)
