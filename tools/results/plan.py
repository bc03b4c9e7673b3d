"""The experiments behind docs/results.md, and the folders that they run in."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from ccl_dist.core.config import Config
from ccl_dist.core.config_files import load_config
from ccl_dist.core.run_folder import RunFolder
from ccl_dist.core.storage import slug

ROOT = Path("runs/results").absolute()
DATA = Path(os.environ.get("CCL_DATA", "data"))
COMMON = ("eval.report=false", "eval.every=0", "train.threads=1", "data.loader=memmap")  # FFCV compiles for each run
FRESH = 10  # the first seed that played no part in choosing any setting


@dataclass(frozen=True)
class Experiment:
    preset: str
    method: str
    changes: tuple[str, ...] = ()
    seeds: int = 3
    first_seed: int = FRESH
    pooled: bool = False
    """Whether run i is tested on fold i, so that five runs test every row once."""
    title: str = ""
    again: tuple[str, ...] = ()
    """What `ccl eval` then asks of each run. Its answers count instead of the run's own."""

    def config(self, number: int) -> Config:
        seed = self.first_seed + number
        named = [change for change in self.changes if not change.startswith("data.path")]
        folder = ROOT / self.preset / slug(",".join([self.method, *named])) / f"seed{seed}"
        of_this_run = [f"method={self.method}", f"seed={seed}", f"out={folder}"]
        if self.pooled:
            of_this_run.append(f"data.fold={number}")
        return load_config(self.preset, [*of_this_run, *COMMON, *self.changes])

    @property
    def command(self) -> str:
        """The public command that does the same runs."""
        changes = [change.replace(f"={DATA}/", "=$CCL_DATA/") for change in (*COMMON, *self.changes)]
        settings = [f'"{change}"' if set(change) & set(" []$") else change for change in changes]
        count = f"--{'folds' if self.pooled else 'seeds'} {self.seeds}"
        runs = f"ccl compare {self.preset} --methods {self.method} {count} seed={self.first_seed} {' '.join(settings)}"
        return f"{runs}; ccl eval RUN {' '.join(self.again)}" if self.again else runs

    def folders(self) -> list[RunFolder]:
        return [RunFolder(self.config(number).folder / self._answers) for number in range(self.seeds)]

    @property
    def _answers(self) -> str:
        return f"evals/{slug(','.join(self.again))}" if self.again else ""

    @property
    def has_peer(self) -> bool:
        """Whether fairlearn runs beside it: under a budget for dp alone."""
        return list(self.config(0).eval.limits) == ["dp"]

    def but(self, *changes: str, **fields: object) -> "Experiment":
        return replace(self, changes=(*self.changes, *changes), **fields)


NO_ATTACKERS = "eval.leakage=false"
NO_BUDGET = ("eval.max_dp=null", "eval.max_eo=null", NO_ATTACKERS)
SEX_NO_INPUT = "data.sensitive_as_input=false"
ACS_INCOME = (
    f"data.path={DATA / 'acs' / 'ACSIncome.validation.parquet'}",
    "data.sensitive=[SEX, RAC1P]",
    "data.label=PINCP",
    "eval.max_rows=50000",
)
ACS_BY_SEX = (*ACS_INCOME, "data.sensitive=SEX", "data.categorical=[COW, MAR, RELP, RAC1P]", "eval.max_rows=100000")
WITH_LABELS = ("loss.terms.supervised.weight=3", "hide.strength=5")


def by_race(source: str, label: str, positive: str) -> tuple[str, ...]:
    return f"data.source={source}", "data.sensitive=race", f"data.label={label}", f"data.positive={positive}"


def hiding(title: str, preset: str, *changes: str) -> list[Experiment]:
    hide = Experiment(preset, "hide", changes, title=title)
    return [hide, hide.but(method="raw", seeds=1), hide.but("eval.erase=true", method="raw", seeds=1)]


def certified(title: str, preset: str, limit: float, *changes: str) -> list[Experiment]:
    blind = Experiment(preset, "hide", (f"hide.max_dp={limit}", *changes, NO_ATTACKERS), first_seed=30, title=title)
    return [blind, blind.but(*WITH_LABELS), Experiment(preset, "raw", (*changes, NO_ATTACKERS), seeds=1)]


def from_scratch(title: str, preset: str) -> list[Experiment]:
    trained = Experiment(preset, "ccl", (NO_ATTACKERS,), title=title)
    return [trained, trained.but(method="random"), trained.but(method="raw", seeds=1)]


def budgeted(title: str, preset: str, *changes: str, pooled: bool = False) -> Experiment:
    return Experiment(preset, "raw", (NO_ATTACKERS, *changes), 5 if pooled else 3, pooled=pooled, title=title)


def as_published(preset: str, *changes: str, seeds: int = 5, pooled: bool = False) -> list[Experiment]:
    """SimCLR and CCL. No setting was chosen by these seeds' test rows."""
    return [Experiment(preset, method, (*changes, *NO_BUDGET), seeds, 0, pooled) for method in ("simclr", "ccl")]


def clustering(preset: str, first_seed: int = FRESH) -> list[Experiment]:
    fair = Experiment(preset, "cluster", first_seed=first_seed)
    return [fair, fair.but(method="raw")]


def on_views(preset: str, method: str) -> Experiment:
    """A student's network under a method that needs strong views. It encodes as many images, two of each row."""
    recipe = "views.crop_scale=[0.5,1] views.jitter=0.8 views.hue=0.05 views.greyscale=0.1 train.lr=2e-3"
    temperature = ["loss.temperature=0.1"] if method in ("simclr", "ccl", "fscl") else []
    epochs = f"train.epochs={load_config(preset).train.epochs // 2}"
    return Experiment(preset, method, (*recipe.split(), epochs, *temperature, NO_ATTACKERS), title=method)


def student(preset: str, strength: float, *changes: str) -> Experiment:
    return Experiment(preset, "distill", (f"hide.strength={strength}", *changes), title=f"distill, strength {strength}")


def untrained(preset: str, *changes: str) -> Experiment:
    return Experiment(preset, "random", (NO_ATTACKERS, *changes), seeds=1, title="untrained")


def pixels(preset: str) -> Experiment:
    return Experiment(preset, "raw", (NO_ATTACKERS, "eval.max_rows=10000"), seeds=1, title="pixels")


def adapted(title: str, preset: str, *again: str) -> Experiment:
    return Experiment(preset, "adapt", (NO_ATTACKERS,), title=title, again=again)


def from_a_backbone(title: str, preset: str, *changes: str) -> list[Experiment]:
    """SimCLR and CCL on the same blocks, with their projector and no anchor. They need stronger views."""
    views = ("views.crop_scale=[0.4,1]", "views.jitter=0.8", "views.greyscale=0.2")
    settings = (*views, "train.steps=60", "train.batch_size=32", *changes, NO_ATTACKERS)
    return [Experiment(preset, method, settings, title=f"{title}, {method}") for method in ("simclr", "ccl")]


def batch_norm(title: str, *changes: str) -> Experiment:
    labels = ("data.label=[age>=35, gender]", "data.positive={gender: female}")
    return Experiment("utkface-small", "ccl", (*labels, *changes, NO_ATTACKERS), title=title)


OFFICE = ("data.source=office31", "data.sensitive=domain", "data.label=object")
SKEWED = ("data.label=gender", "data.positive=female", "data.skew=4", NO_ATTACKERS)
PAPER = {
    "adult": as_published("adult"),
    "compas": as_published("compas", pooled=True),
    "german": as_published("german", pooled=True),
    "crime": as_published("crime", pooled=True),
    "law-school": as_published("law-school", "train.epochs=20"),
    "utkface": as_published("utkface-fair", seeds=3),
    "celeba": as_published("celeba-fair", seeds=3),
}
STUDIES = {
    "adapt-sites": [adapted("PACS", "pacs-adapt")],
    "adapt-faces": [
        adapted("UTKFace", "utkface-adapt"),
        adapted("UTKFace, skewed", "utkface-adapt", *SKEWED),
        adapted("CelebA", "celeba-adapt"),
    ],
    "adapt-elsewhere": [adapted("Office-31, after UTKFace", "utkface-adapt", *OFFICE)],
    "adapt-unseen": [adapted("Office-31", "images-adapt").but(*OFFICE)],
    "backbone-sites": from_a_backbone("PACS", "pacs-adapt"),
    "backbone-faces": from_a_backbone("UTKFace", "utkface-adapt", "eval.max_rows=2000"),
    "celeba-distill": [
        student("celeba-distill", 1, "data.loader=ffcv", NO_ATTACKERS),
        untrained("celeba-distill"),
        pixels("celeba-distill"),
    ],
    "distill": [
        on_views("utkface-distill", "simclr"),
        student("utkface-distill", 0, NO_ATTACKERS),
        student("utkface-distill", 1),
        student("utkface-distill", 3),
        untrained("utkface-distill"),
        pixels("utkface-distill"),
    ],
    "skewed": [
        on_views("utkface-skewed", "simclr"),
        student("utkface-skewed", 1, NO_ATTACKERS),
        student("utkface-distill", 1, "train.epochs=10").but(
            again=SKEWED, title="the same, pre-trained on unskewed rows"
        ),
        *(on_views("utkface-skewed", method) for method in ("fscl", "byol", "vicreg")),
        on_views("utkface-skewed", "simclr").but(
            again=("eval.balanced=cells",), title="simclr, probe weighted by cell"
        ),
        untrained("utkface-skewed"),
        pixels("utkface-skewed"),
    ],
    "norm-groups": [batch_norm("the whole batch"), batch_norm("groups of 16 views", "train.norm_rows=64")],
    "colour": [
        *(Experiment("color-mnist", method, title=method) for method in ("simclr", "ccl", "ccl-align")),
        untrained("color-mnist"),
        pixels("color-mnist"),
    ],
    "hiding": [*hiding("UTKFace, race", "utkface-hide"), *hiding("CelebA, sex", "celeba-hide")],
    "hiding-tables": [
        *hiding("Adult without fnlwgt, sex", "adult-hide", "data.drop=fnlwgt"),
        *hiding("ACSIncome, sex", "table-hide", *ACS_BY_SEX[:-1]),
        *hiding("COMPAS, race", "table-hide", *by_race("compas", "two_year_recid", "0")),
        *hiding("Crime, race", "table-hide", *by_race("crime", "violent_crime", "low")),
    ],
    "certified": [
        *certified("Adult without fnlwgt", "adult-hide", 0.1, "data.drop=fnlwgt"),
        *certified("ACSIncome by sex", "table-hide", 0.05, *ACS_BY_SEX)[1:],
    ],
    "budgets": [
        budgeted("Adult", "adult-fair"),
        budgeted("Adult, sex no input", "adult-fair", SEX_NO_INPUT, "eval.max_dp=0.05"),
        budgeted("COMPAS", "compas-fair", pooled=True),
        budgeted("German Credit", "german-fair", pooled=True),
        budgeted("Crime", "crime-fair", pooled=True),
        budgeted("Law School", "law-school-fair"),
        budgeted("UTKFace, on DINOv2", "utkface-pretrained-fair"),
    ],
    "scratch": [*from_scratch("CelebA", "celeba-scratch"), *from_scratch("UTKFace", "utkface-scratch")],
    "paper": [each for pair in PAPER.values() for each in pair],
    "clustering": clustering("mnist-usps"),
    "mtfl": clustering("mtfl"),
    "clustering-chosen": [*clustering("reverse-mnist", first_seed=0), *clustering("office31", first_seed=0)],
}
"""Each is one table of the page."""
