"""All that is known of formats 1 to 4. Each function takes what was stored, and gives it in today's form."""

import ast
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_LIMITS = ("max_dp", "max_eo", "max_eopp", "min_impact_ratio")


def config(content: dict[str, Any]) -> dict[str, Any]:
    return _with_its_split(_with_its_confidence(content))


def _with_its_split(content: dict[str, Any]) -> dict[str, Any]:
    """Up to format 4, a split was always drawn by shuffling all rows."""
    data = content.get("data") or {}
    if content.get("format") not in ("1", "2", "3", "4") or not isinstance(data, dict):
        return content
    return content if "data.stable_split" in content else content | {"data": {"stable_split": False} | data}


def former_defaults(first_format: int) -> dict[str, Any]:
    """The defaults under which a run of this format was begun, where today's are others."""
    if first_format > 4:
        return {}
    return {"data.stable_split": False, "data.pack_format": "raw", "eval.max_rows": 200_000}


def _with_its_confidence(content: dict[str, Any]) -> dict[str, Any]:
    """Limits had no confidence unless one was set. A run without limits takes today's default, should it get any."""
    if content.get("format") not in ("1", "2") or not isinstance(settings := content.get("eval"), dict):
        return content
    settings.pop("budget_rows", None)
    if content["format"] == "1":
        settings.setdefault("confidence", None)
    if settings.get("confidence") is None and all(settings.get(key) is None for key in _LIMITS):
        settings.pop("confidence", None)
    return content


def run_file(name: str, content: dict[str, Any]) -> dict[str, Any]:
    if name == "run.json":
        return {"first_format": content["format"]} | content
    if content["format"] > 2:
        return content
    if name == "data.json":
        return {"copies": [], "image_bits": 16, "screened": False, "cropped": True} | content
    if name == "metrics.json":
        for task in (*content["tasks"].values(), *content["validation"].values()):
            task.pop("tpr_gap", None)  # it repeated eopp
            task["worst_group_accuracy"] = _worst_cell(task)
            if "frontier" in task.get("budget", {}):
                task["flags"] += _search_warnings(task["budget"])
                _trim_frontier(task["budget"])
    return content


def _worst_cell(task: dict[str, Any]) -> dict[str, Any]:
    """It was the worst group's accuracy. The rates by group hold that of each cell of label and group."""
    cells = []
    for group in task["groups"].values():
        cells += [each["tpr"] for each in group.get("classes", {"": group}).values()]
        if (fpr := group.get("fpr", {})).get("value") is not None:
            cells.append({"value": 1 - fpr["value"], "low": 1 - fpr["high"], "high": 1 - fpr["low"]})
    cells = [cell for cell in cells if cell["value"] is not None]
    return (
        {end: min(cell[end] for cell in cells) for end in ("value", "low", "high")}
        if cells
        else task["worst_group_accuracy"]
    )


def _search_warnings(budget: dict[str, Any]) -> list[str]:
    """The search that had no confidence could end on a constant, or count the training rows in."""
    validation, found = budget["frontier"]["validation"], []
    if budget.pop("only_a_constant", False):
        found.append("[constant] Only a constant prediction meets the limits.")
    if any(validation[gap][budget["chosen"]] > limit for gap, limit in budget["limits"].items()):
        found.append("[met-in-training] The limits are met only with the training rows counted in.")
    return found


def _trim_frontier(budget: dict[str, Any]) -> None:
    """Its candidates went on past the smallest gap, and ended in a constant. Today's end in the chosen one."""
    gaps = budget["frontier"]["validation"][next(iter(budget["limits"]))][:-1]
    kept = [*range(1 + gaps.index(min(gaps))), budget["chosen"]]
    for metrics in budget["frontier"].values():
        metrics.update({name: [values[position] for position in kept] for name, values in metrics.items()})
    budget["chosen"] = len(kept) - 1


def reading(not_missing: list[str], summary: dict[str, Any]) -> dict[str, Any]:
    """The data settings under which a run's files are read again, from its data.json.

    Both formats cropped images and screened nothing. Format 1 took all 16 bits of an image, and `NA` as a category
    where it stood among the codes of regions.
    """
    settled = {"image_bits": summary["image_bits"], "screen": summary["screened"], "crop": summary["cropped"]}
    if summary["screened"]:
        return settled
    names = [*summary["groups"], *(name for classes in summary["tasks"].values() for name in classes)]
    na_is_real = any(re.search(r"(^|[^=]=)NA( &|$)", name) for name in names)
    na_is_real |= any("'NA' is one of them" in column["why"] for column in summary["columns"])
    added = ["NA"] if na_is_real and "NA" not in not_missing else []
    return settled | {"not_missing": not_missing + added}


def guessed_encoding(first_format: int, summary: dict[str, Any]) -> dict[str, Any]:
    """Another such setting. Up to format 4, any guess of a file's code page was taken."""
    guess = summary.get("encoding") or "ascii"
    return {"encoding": guess} if first_format <= 4 and not guess.lower().startswith(("utf", "ascii")) else {}


def listing(first_format: int, source: str) -> dict[str, Any]:
    """More such settings. Up to format 4, no metadata was looked for, and a name in two archives was one image."""
    return {"options": {"names_only": True}} if first_format <= 4 and source == "images" else {}


def fits_on_a_sample(first_format: int) -> bool:
    """Whether targets and a backbone's scale come from a sample of the training rows. They once came from all."""
    return first_format > 4


@dataclass(frozen=True)
class Screening:
    """What the screening of a run of format 4 or earlier has found. The run keeps to that, and so keeps its split."""

    tied_by: str | None = None
    has_copies: bool = False
    identifiers: tuple[str, ...] = ()
    copies_of_attribute: tuple[str, ...] = ()


def screening(first_format: int, summary: dict[str, Any]) -> Screening | None:
    """From the run's data.json. Once the run has been continued, that holds the findings as they are."""
    if first_format > 4:
        return None
    if found := summary.get("former_screening"):
        names = tuple(found["identifiers"]), tuple(found["copies_of_attribute"])
        return Screening(found["tied_by"], found["has_copies"], *names)

    def left_out(why: str) -> tuple[str, ...]:
        return tuple(column["name"] for column in summary["columns"] if column["why"] == why)

    warnings = "\n".join(summary["warnings"])
    tied_by = re.search(r"^\[person\] Rows that share a value of (.*) count as one", warnings, re.MULTILINE)
    column = ast.literal_eval(tied_by[1]) if tied_by else None
    return Screening(column, "[copies]" in warnings, left_out("an identifier"), left_out("a copy of the attribute"))


def originals(first_equal: Any, inputs: Any, cells: Any) -> Any:
    """Of `first_equal` [rows], those that such a run took for originals. It judged each cell of label and group."""
    import numpy as np

    first, counts = np.unique(first_equal, return_counts=True)
    is_shared, own_cells = np.bincount(inputs[first])[inputs[first]] > 1, cells[first]
    distinct, repeated, shared = (np.bincount(own_cells, each) for each in (None, counts > 1, is_shared))
    is_beyond_chance = (repeated > 5 * shared + 2) & (repeated > 0.02 * distinct) & (len(distinct) > 1)
    own = distinct - shared
    recurring = np.bincount(own_cells, (counts > 1) & ~is_shared) / own.clip(1)
    usual = np.where((own >= 20) & (distinct >= distinct[:, None] / 2), recurring, 1).min(axis=1)
    stands_out = (own >= 20) & (recurring > 2 * usual + 0.1 + 1 / np.sqrt(own.clip(1)))
    has_copies = is_beyond_chance | stands_out | (len(counts) >= 20 and np.gcd.reduce(counts) > 1)
    return np.where(has_copies[cells], first_equal, np.arange(len(cells)))


def holds_people(summary: dict[str, Any]) -> bool:
    """Whether an unscreened run, by its data.json, took a column as an input that seemed to name people."""
    return not summary["screened"] and any("may name a person" in line for line in summary["warnings"])


FORMER_CACHES = {
    "scans": r"[0-9a-f]{20}\.(json|lock)",
    "features": r"[0-9a-f]{20}\.(npy|lock)",
    "packs": r"[0-9a-f]{20}-\d+px-\w+-\w+",
}
"""By folder of the cache, the names of what earlier releases kept there, and nothing reads any more."""

OLD_CSV_HEADER = b"study,task,method,group,metric,seeds,value,low,high,seed,caution\r"
"""Of a report, whose results.md then has no mark of its own."""


def reads_networks_as_published(first_format: int) -> bool:
    """Whether a run that was begun in this format reads a network as its makers do. An older run keeps its own way.

    There, the features of any model from transformers were its first token and the mean of the others, and their
    checksum covered weights that were drawn at random. Images were decoded alike for all networks, at a size that
    the patches need not divide. A timm tag in `model.encoder` named no weights.
    """
    return first_format > 3


def selection_rule(rule: str) -> str:
    return rule.replace("tpr_gap", "eopp")


def checkpoint(stored_format: int, tensors: dict[str, Any], optimised: list[str]) -> dict[str, Any]:
    """Up to format 3, the clusterer was no part of the phases.

    Format 1 had no terms, and numbered the state of the `optimised` parameters, with any centres first.
    """
    if stored_format > 1:
        return {re.sub(r"^(\w+)\.clusterer\.", r"\1.phases.clusterer.", name): each for name, each in tensors.items()}
    homes = {"decoder": "terms.reconstruction.", "heads": "terms.supervised."}
    homes |= {"centres": "phases.clusterer.", "targets": "phases.clusterer."}
    by_number = sorted(optimised, key=lambda name: name != "phases.clusterer.centres")
    renamed = {}
    for stored_name, value in tensors.items():
        owner, first, *rest = stored_name.split(".")
        name = homes.get(first, "") + first if owner == "model" else by_number[int(first)]
        renamed[".".join([owner, name, *rest])] = value
    return renamed


def model(description: dict[str, Any], shared: dict[str, Any]) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """The stages of model.json, and the arrays of probes.safetensors. Format 1 had a fixed key for each stage."""
    if description["format"] > 1:
        return description["stages"], shared
    stages = {"table": description["preprocessing"]}
    if not description["preprocessing"]:
        size = (description.get("backbone") or description["encoder"])["input_shape"][-1]
        stages = {"images": {"size": size, "decode_size": description["decode_size"] or size}}
    stages |= {kind: description[kind] for kind in ("backbone", "encoder") if description.get(kind)}
    owners = {name: name.partition(".")[0] for name in shared}
    stages |= {kind: {} for kind in ("eraser", "clusters") if kind in owners.values()}
    if "clusters" not in stages:
        stages["heads"] = {"tasks": description["tasks"], "certificates": {}}
    arrays = {}
    for name, owner in owners.items():
        kind = owner if owner in stages else "heads"
        arrays[f"{list(stages).index(kind)}.{name.removeprefix(f'{kind}.')}"] = shared[name]
    return [{"kind": kind, "settings": settings} for kind, settings in stages.items()], arrays


@dataclass(frozen=True)
class SearchedHead:
    """What the search without a confidence left: a score that is linear in P(label, group | x)."""

    label: Any
    groups: Sequence[Any]
    """A probe of the group among the rows of each label."""
    weights: Any
    """[2, groups]."""
    certificate = None

    @classmethod
    def stored_in(cls, arrays: dict[str, Any], read_probe: Callable[[str], Any]) -> "SearchedHead | None":
        if "weights" not in arrays:
            return None
        return cls(read_probe("label/"), [read_probe("group0/"), read_probe("group1/")], arrays["weights"])

    def answer(self, x: Any) -> tuple[Any, None]:
        from ccl_dist.core.arrays import namespace  # late, since every `import ccl_dist` loads this module

        p, weights = self.label.probabilities(x), self.weights / abs(self.weights).max().clip(min=1)
        margin = sum(p[:, y, None] * (self.groups[y].probabilities(x) @ weights[y, :, None]) for y in (0, 1))
        return namespace(x).concatenate([1 - margin, 1 + margin], axis=1) / 2, None

    def to_arrays(self) -> dict[str, Any]:
        probes = {"label": self.label, "group0": self.groups[0], "group1": self.groups[1]}
        arrays = {f"{name}/{key}": array for name, probe in probes.items() for key, array in probe.to_arrays().items()}
        return arrays | {"weights": self.weights}


class _Record:
    """Stands in for a pickled class that is gone, and keeps its fields."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state.get("__dict__", state))  # pydantic wraps them


def encoder_state(state: dict[str, Any]) -> dict[str, Any]:
    """A `FairEncoder` held what its model card says in objects, and now holds it as plain data."""
    if isinstance(old := state.get("_origin"), _Record):
        origin = vars(old)
        recipe = origin.pop("recipe")
        start = recipe.model.weights or recipe.model.backbone
        state["_origin"] = origin | {"method": recipe.method, "seed": recipe.seed, "start": start, "limits": {}}
    return {"max_dp": None, "confidence": 0.95} | state


def classifier_state(state: dict[str, Any]) -> dict[str, Any]:
    """A `FairClassifier` had fewer arguments, and neither checked nor blanked the columns of a user's estimator."""
    fitted: dict[str, Any] = {"_checked": None, "_constants": {}} if "head_" in state else {}
    return dict.fromkeys(["pos_label", "min_recall", "keep"]) | fitted | state


def certificate(content: dict[str, Any]) -> dict[str, Any]:
    """It named no class. A cross-fitted one judged five models, of which the mean was served."""
    proviso = "It judged five models, of which the mean is served, and that may not keep to it. Fit again."
    return {"positive": None, "proviso": proviso if content.get("cross_fitted") else ""} | content


_GONE = "core.migrations:_Record"
_SECTIONS = "Recipe ViewsConfig ModelConfig LossConfig TermConfig ClusterConfig HideConfig TrainConfig EvalConfig"
_SCORERS = {name: f"constraints.scorers:{name}" for name in ("Shares", "Classifier")}
_PICKLED = {
    "budgets.certificate": {name: f"constraints.certificate:{name}" for name in ("Certificate", "Claim")},
    "budgets.certified": {"CertifiedHead": "constraints.head:ConstrainedHead"},
    "budgets.posteriors": {name: f"constraints.head:{name}" for name in ("Posteriors", "Calibration")},
    "budgets.rule": {"Rule": "constraints.head:Rule"},
    "config.schema": dict.fromkeys(_SECTIONS.split(), _GONE),
    "data.tables.features": {
        name: f"tables.features:{name}" for name in "Preprocessing Number Category Vector".split()
    },
    "estimators.classifier": {"FairClassifier": "constraints.classifier:FairClassifier"},
    "estimators.encoder": {"FairEncoder": "training.encoder:FairEncoder"},
    "estimators.learners": _SCORERS,
    "constraints.learners": _SCORERS,
    "metrics.heads": {name: f"core.layers:{name}" for name in ("Layers", "Eraser", "Codebook", "ClusterHead")},
    "export.writing": {"Origin": _GONE},
    "stages.model": {"_unpickle": "model.model:_unpickle"},
}
"""For each module that a saved estimator may name and that is gone, this says where its classes are now."""


class PickledModules:
    """Lets `pickle` import those modules. It is asked only after every real module has been searched."""

    @classmethod
    def install(cls) -> None:
        sys.meta_path.append(cls())

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        is_old = "." in name and any(f"ccl_dist.{old}.".startswith(f"{name}.") for old in _PICKLED)
        return ModuleSpec(name, self, is_package=True) if is_old else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        for name, path in _PICKLED.get(module.__name__.removeprefix("ccl_dist."), {}).items():
            home, _, attribute = path.partition(":")
            setattr(module, name, getattr(import_module(f"ccl_dist.{home}"), attribute))
