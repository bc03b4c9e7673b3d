"""The experiments behind docs/results.md, and the folders that they run in."""

from dataclasses import dataclass, replace
from pathlib import Path

from ccl_dist.config import Config, load_config
from ccl_dist.config.yaml_text import read_yaml
from ccl_dist.runs import RunFolder
from ccl_dist.storage import slug
from ccl_dist.sweeps import grid

ROOT = Path("runs/results").absolute()
COMMON = ("eval.report=false", "train.threads=1", "data.loader=memmap")  # FFCV would compile anew for each short run


@dataclass(frozen=True)
class Experiment:
    preset: str
    method: str
    changes: tuple[str, ...] = ()
    seeds: int = 5
    pooled: bool = False
    """Whether seed s is tested on fold s, so that five runs test every row once."""

    def config(self, seed: int) -> Config:
        folder = ROOT / self.preset / slug(",".join([self.method, *self.changes])) / f"seed{seed}"
        own = [f"method={self.method}", f"seed={seed}", f"out={folder}", *[f"data.fold={seed}"] * self.pooled]
        return load_config(self.preset, [*own, *COMMON, *self.changes])

    def folders(self) -> list[RunFolder]:
        return [RunFolder(self.config(seed).folder) for seed in range(self.seeds)]

    @property
    def has_attribute(self) -> bool:
        return self.config(0).data.sensitive_as_input

    def but(self, *changes: str, **fields: object) -> "Experiment":
        return replace(self, changes=(*self.changes, *changes), **fields)

    @property
    def trained_by(self) -> "Experiment":
        """The experiment whose encoders this one only probes again, which may be itself."""
        return replace(self, changes=tuple(change for change in self.changes if not change.startswith("eval.")))


METHODS = ("raw", "random", "supervised", "simclr", "ccl", "ccl-align")
WITHOUT_ATTRIBUTE = "data.sensitive_as_input=false"
TIGHTER = "eval.max_dp=0.035"
FEW_KNOWN = "data.known_fraction=0.1"
NO_DECODER = (WITHOUT_ATTRIBUTE, "loss.reconstruction=0")
STRONGER = "loss.align_weight=25"


def table(name: str, *shorter: str, pooled: bool = False) -> list[Experiment]:
    """The paper's recipe, then every method on the fair one, and the main ones without the attribute as an input."""
    paper = [Experiment(name, method, shorter, pooled=pooled) for method in ("simclr", "ccl")]
    fair = [Experiment(f"{name}-fair", method, pooled=pooled) for method in METHODS]
    without = [each.but(WITHOUT_ATTRIBUTE) for each in fair if each.method not in ("random", "supervised")]
    return [*paper, *fair, *without, fair[-1].but(*NO_DECODER, STRONGER)]


def find(study: str, method: str, *changes: str) -> Experiment:
    """Of the study's fair preset."""
    return next(e for e in PROBED[study] if (e.preset, e.method, e.changes) == (f"{study}-fair", method, changes))


def as_published(study: str, method: str) -> Experiment:
    """With the paper's recipe, where the study has it."""
    return next(e for e in PROBED[study] if e.method == method)


def images(preset: str, supervised_epochs: int) -> list[Experiment]:
    """With labels to learn from, a network needs far fewer epochs."""
    shorter = {"supervised": (f"train.epochs={supervised_epochs}",)}
    return [Experiment(preset, method, shorter.get(method, ()), seeds=3) for method in METHODS]


def variants(preset: str, seeds: int, *hiding: str) -> list[Experiment]:
    ccl, aligned = (Experiment(preset, method, seeds=seeds) for method in ("ccl", "ccl-align"))
    return [
        ccl.but(method="tight-ccl"),
        *(ccl.but(f"loss.objective={name}") for name in ("donsker-varadhan", "jensen-shannon", "wasserstein")),
        ccl.but("eval.erase=true"),
        aligned.but("loss.align=sinkhorn"),
        aligned.but(*hiding, FEW_KNOWN),
    ]


def clustering(preset: str, *shorter: str) -> list[Experiment]:
    """The preset, k-means on its inputs, and the shipped ablation: of one seed where it has a `shorter` schedule."""
    full = Experiment(preset, "cluster", seeds=3)
    ablation = []
    for point in read_yaml(grid.shipped_sweeps()["cluster-ablation"], grid.FORMAT)["points"]:
        changes = (f"{key}={value}" for key, value in point.items() if key != "method")
        if point.get("method") != "raw":
            ablation.append(full.but(*shorter, *changes, method=point["method"], seeds=1 if shorter else 3))
    return list(dict.fromkeys([full, full.but(method="raw"), *ablation]))


PROBED = {
    "adult": [
        *table("adult"),
        *(Experiment("adult-fair", method, (TIGHTER,)) for method in ("raw", "simclr", "ccl-align")),
        *(Experiment("adult-fair", method, NO_DECODER) for method in ("simclr", "ccl-align")),
        Experiment("adult-fair", "ccl-align", (*NO_DECODER, STRONGER, FEW_KNOWN)),
        *variants("adult-fair", 5, WITHOUT_ATTRIBUTE),
    ],
    "compas": table("compas", pooled=True),
    "german": table("german", pooled=True),
    "crime": table("crime", pooled=True),
    "law-school": table("law-school", "train.epochs=20"),
    "demo": [*images("demo-fair", 30), *variants("demo-fair", 3)],
    "utkface": images("utkface-fair", 2),
    "celeba": images("celeba-fair", 5),
    "celeba-pretrained": images("celeba-pretrained-fair", 5),
}
TABLES = ("adult", "compas", "german", "crime", "law-school")
_SHORTER = ("cluster.start=0.5", "cluster.self_labelling=0", "cluster.pair_groups=false")
CLUSTERED = {
    "mnist-usps": clustering("mnist-usps", "train.epochs=1", *_SHORTER),
    "reverse-mnist": clustering("reverse-mnist", "train.epochs=1", "cluster.start=0.6", "cluster.self_labelling=1"),
    "office31": [*clustering("office31"), Experiment("office31", "cluster", ("cluster.align=false",), seeds=3)],
    "mtfl": clustering("mtfl"),
}
