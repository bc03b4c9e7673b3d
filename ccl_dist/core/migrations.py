"""All that is known of the earlier formats, 1 to 4, and of the defaults of earlier releases.

Most functions take what a release stored, and return it in today's form. The others say how a run that an earlier
release began must go on. Such a run is known by its `first_format`, since continuing it rewrites its files in today's
format.

A `summary` is the content of a run's data.json, which data/summary.py makes. A `budget` is the part of a task's entry
in metrics.json that records its fairness limits. "The old search" is how formats 1 and 2 chose a head under limits
that had no confidence: from a list of candidates, which is stored as the budget's `frontier`.

Every `import ccl_dist` loads this module, so at the top it imports only the standard library.
"""

import ast
import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

# --- Configs and sweeps ---

_LIMITS = ("max_dp", "max_eo", "max_eopp", "min_impact_ratio")


def config(content: dict[str, Any]) -> dict[str, Any]:
    """Migrate the content of a config file, in which every scalar is still text."""
    return _with_its_split(_with_its_confidence(content))


def _with_its_split(content: dict[str, Any]) -> dict[str, Any]:
    """Switch `data.stable_split` off up to format 4, where a split was always drawn by shuffling all rows."""
    data = content.get("data") or {}
    is_old = content.get("format") in ("1", "2", "3", "4")
    if not is_old or not isinstance(data, dict) or "data.stable_split" in content:
        return content
    return content | {"data": {"stable_split": False} | data}


def _with_its_confidence(content: dict[str, Any]) -> dict[str, Any]:
    """Set `eval.confidence` to None in a config of format 1 that has limits, and states no confidence.

    In formats 1 and 2, a config with neither limits nor a confidence loses that key, so that it takes today's default
    should it get limits. Both also lose `eval.budget_rows`, which is no setting today. `content` is changed in place.
    """
    settings = content.get("eval")
    if content.get("format") not in ("1", "2") or not isinstance(settings, dict):
        return content
    settings.pop("budget_rows", None)
    if content["format"] == "1":
        settings.setdefault("confidence", None)
    if settings.get("confidence") is None and all(settings.get(key) is None for key in _LIMITS):
        settings.pop("confidence", None)
    return content


def former_defaults(first_format: int) -> dict[str, Any]:
    """Return the defaults under which a run of this format was begun, where today's defaults differ."""
    if first_format > 4:
        return {}
    return {"data.stable_split": False, "data.pack_format": "raw", "eval.max_rows": 200_000}


def kept_settings(stored: Any, given: Collection[str], not_from_preset: Collection[str]) -> dict[str, Any]:
    """Return the settings that a continued run takes from its `stored` Config, since their defaults have changed.

    A command can still change them. `given` are all the keys that the command sets, and `not_from_preset` are those
    among them that no shipped preset gave.
    """
    kept: dict[str, Any] = {}
    if "eval.confidence" not in given and stored.eval.limits:  # limits had no confidence by default
        kept["eval.confidence"] = stored.eval.confidence
    if "train.norm_rows" not in not_from_preset:  # the presets `celeba` and `utkface` set it
        kept["train.norm_rows"] = stored.train.norm_rows
    if "train.pretrained_lr" not in given:  # pretrained weights learnt at `train.lr`
        kept["train.pretrained_lr"] = stored.train.pretrained_lr
    return kept


def selection_rule(rule: str) -> str:
    """Migrate a sweep's rule for selecting a setting, in which `eopp` may be called `tpr_gap`."""
    return rule.replace("tpr_gap", "eopp")


# --- A run's JSON files, and its report ---

_LATER_FINGERPRINTS = ("code of a plug-in", "names or units")
"""The fingerprints (hashes of a run's data, weights and code, in run.json) that earlier releases' runs may lack."""
_OLD_CSV_HEADER = b"study,task,method,group,metric,seeds,value,low,high,seed,caution\r"


def run_file(name: str, content: dict[str, Any]) -> dict[str, Any]:
    """Migrate the content of the JSON file with this name in a run folder."""
    if name == "run.json":
        return {"first_format": content["format"]} | content
    if content["format"] > 2:
        return content
    if name == "data.json":  # these formats cropped all images and screened nothing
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
    """Return the accuracy in the worst cell of label and group, from a task's entry in metrics.json.

    Old formats stored the worst group's accuracy instead, which is returned if no cell has a value. A cell's accuracy
    is its group's true-positive rate for that class. For the negative one of two classes, it is 1 less the
    false-positive rate.
    """
    cells = []
    for group in task["groups"].values():
        by_class = group["classes"].values() if "classes" in group else [group]
        cells += [rates["tpr"] for rates in by_class]
        fpr = group.get("fpr", {})
        if fpr.get("value") is not None:
            cells.append({"value": 1 - fpr["value"], "low": 1 - fpr["high"], "high": 1 - fpr["low"]})
    cells = [cell for cell in cells if cell["value"] is not None]
    if not cells:
        return task["worst_group_accuracy"]
    return {end: min(cell[end] for cell in cells) for end in ("value", "low", "high")}


def _search_warnings(budget: dict[str, Any]) -> list[str]:
    """Return the warnings for a head that the old search, which had no confidence, chose under fairness limits.

    That search could end on a constant prediction, or meet the limits only by counting the training rows in. The key
    `only_a_constant` is removed from `budget`.
    """
    validation = budget["frontier"]["validation"]  # for each metric, a value for each candidate head
    warnings = []
    if budget.pop("only_a_constant", False):
        warnings.append("[constant] Only a constant prediction meets the limits.")
    if any(validation[gap][budget["chosen"]] > limit for gap, limit in budget["limits"].items()):
        warnings.append("[met-in-training] The limits are met only with the training rows counted in.")
    return warnings


def _trim_frontier(budget: dict[str, Any]) -> None:
    """Make the old search's list of candidate heads end in the chosen one, as today's does.

    The old list went on past the smallest gap, and ended in a constant prediction. `budget["frontier"]` has a value
    for each candidate, by split and metric, and `budget["chosen"]` is a position in those lists. Both change in place.
    """
    limited_metric = next(iter(budget["limits"]))
    gaps = budget["frontier"]["validation"][limited_metric][:-1]  # without the constant prediction
    position_of_smallest = gaps.index(min(gaps))
    kept = [*range(position_of_smallest + 1), budget["chosen"]]
    for metrics in budget["frontier"].values():
        for name, values in metrics.items():
            metrics[name] = [values[position] for position in kept]
    budget["chosen"] = len(kept) - 1


def comparable_fingerprints(stored: Mapping[str, str], current: Mapping[str, str]) -> list[str]:
    """Return the names of the fingerprints that must agree. One that the run's release did not take is left out."""
    return [name for name in {**stored, **current} if name in stored or name not in _LATER_FINGERPRINTS]


def old_report_starts(folder: Path) -> dict[str, bytes]:
    """If `folder` holds an earlier release's report, return the first bytes that identify its files, by name.

    Such a report is known by the header of its results.csv. Its results.md has no mark of its own.
    """
    sheet = folder / "results.csv"
    if not sheet.is_file():
        return {}
    with sheet.open("rb") as file:
        is_old = file.read(len(_OLD_CSV_HEADER)) == _OLD_CSV_HEADER
    return {"results.csv": _OLD_CSV_HEADER, "results.md": b"# "} if is_old else {}


# --- How a run reads its data and its networks ---


def data_as_read(data: Any, first_format: int, summary: dict[str, Any]) -> Any:
    """Return a copy of the DataConfig `data` under which a run's files are read again as they first were.

    `summary` is the content of the run's data.json.
    """
    # Formats 1 and 2 cropped images and screened nothing, and format 1 took all 16 bits: `run_file` fills that in.
    settled = {"image_bits": summary["image_bits"], "screen": summary["screened"], "crop": summary["cropped"]}
    if not summary["screened"] and _took_na_as_a_category(summary) and "NA" not in data.not_missing:
        settled["not_missing"] = [*data.not_missing, "NA"]
    if first_format > 4:
        return data.model_copy(update=settled).as_formerly(None)

    # The two remarks below say what the formats up to 4 did.
    if data.source == "images":  # no metadata was looked for, and a name in two archives was one image
        settled["options"] = {"names_only": True}
    guess = summary.get("encoding") or "ascii"
    if not data.encoding and not guess.lower().startswith(("utf", "ascii")):  # any guess of a code page was taken
        settled["encoding"] = guess
    return data.model_copy(update=settled).as_formerly(_screening(summary))


def _took_na_as_a_category(summary: dict[str, Any]) -> bool:
    """Whether `NA` was read as a real value. Format 1 did that where it stood among the codes of regions."""
    names = list(summary["groups"])
    for classes in summary["tasks"].values():
        names += classes
    # A name is a bare value, or such as "region=NA & sex=F". In a rule such as "region==NA", NA is no category.
    is_group_or_class = any(re.search(r"(^|[^=]=)NA( &|$)", name) for name in names)
    is_in_a_column = any("'NA' is one of them" in column["why"] for column in summary["columns"])
    return is_group_or_class or is_in_a_column


@dataclass(frozen=True)
class Screening:
    """What screening found in a run of format 4 or earlier. The run keeps to that, and so keeps its split."""

    tied_by: str | None = None
    """The column whose equal values were taken for one person."""
    has_copies: bool = False
    """Whether some rows were taken for copies of others."""
    identifiers: tuple[str, ...] = ()
    """The columns that were left out as identifiers."""
    copies_of_attribute: tuple[str, ...] = ()
    """The columns that were left out as copies of the sensitive attribute."""


def _screening(summary: dict[str, Any]) -> Screening:
    """Recover an old run's findings from the warnings and the list of columns in its data.json.

    Once the run has been continued, that file holds the findings themselves.
    """
    stored = summary.get("former_screening")
    if stored:
        return Screening(
            tied_by=stored["tied_by"],
            has_copies=stored["has_copies"],
            identifiers=tuple(stored["identifiers"]),
            copies_of_attribute=tuple(stored["copies_of_attribute"]),
        )

    def left_out(why: str) -> tuple[str, ...]:
        return tuple(column["name"] for column in summary["columns"] if column["why"] == why)

    warnings = "\n".join(summary["warnings"])
    person = re.search(r"^\[person\] Rows that share a value of (.*) count as one", warnings, re.MULTILINE)
    return Screening(
        tied_by=ast.literal_eval(person[1]) if person else None,
        has_copies="[copies]" in warnings,
        identifiers=left_out("an identifier"),
        copies_of_attribute=left_out("a copy of the attribute"),
    )


def originals(first_equal: Any, inputs: Any, cells: Any) -> Any:
    """Return the position [rows] of the row that each row is a copy of, as screening up to format 4 decided it.

    A row that is no copy gets its own position. Equal rows may be copies, or may be equal by chance. That was decided
    for each cell of label and group, with the thresholds below. They must stay, or an old run's split would change.

    Args:
        first_equal: For each row, the first row with the same inputs and the same cell, [rows].
        inputs: A code that is equal for rows with equal inputs, [rows].
        cells: The code of each row's label and group together, [rows].
    """
    import numpy as np

    # These have an entry for each distinct row, which is a distinct pair of inputs and cell.
    distinct_rows, counts = np.unique(first_equal, return_counts=True)
    cell_of = cells[distinct_rows]
    inputs_of = inputs[distinct_rows]
    is_repeated = counts > 1
    is_shared = np.bincount(inputs_of)[inputs_of] > 1  # its inputs occur in another cell too

    # These count each cell's distinct rows. Inputs that recur across cells show how often rows are equal by chance.
    n_distinct = np.bincount(cell_of)
    n_repeated = np.bincount(cell_of, weights=is_repeated)
    n_shared = np.bincount(cell_of, weights=is_shared)
    is_beyond_chance = (n_repeated > 5 * n_shared + 2) & (n_repeated > 0.02 * n_distinct) & (len(n_distinct) > 1)

    # A cell stands out if its rows recur far more often than those of another cell that is at least half as large.
    n_unshared = n_distinct - n_shared
    repeat_rate = np.bincount(cell_of, weights=is_repeated & ~is_shared) / n_unshared.clip(1)  # among the unshared
    is_comparable = (n_unshared >= 20) & (n_distinct >= n_distinct[:, None] / 2)  # [cell, the cell to compare it with]
    lowest_rate = np.where(is_comparable, repeat_rate, 1).min(axis=1)
    sampling_noise = 1 / np.sqrt(n_unshared.clip(1))
    stands_out = (n_unshared >= 20) & (repeat_rate > 2 * lowest_rate + 0.1 + sampling_noise)

    is_all_repeated = len(counts) >= 20 and np.gcd.reduce(counts) > 1  # as in a table that was pasted twice
    has_copies = is_beyond_chance | stands_out | is_all_repeated  # [cells]
    return np.where(has_copies[cells], first_equal, np.arange(len(cells)))


def holds_people(summary: dict[str, Any]) -> bool:
    """Whether a run's data.json shows that it was not screened, and took an input that seemed to name people."""
    return not summary["screened"] and any("may name a person" in line for line in summary["warnings"])


def samples_statistics(first_format: int) -> bool:
    """Whether a backbone's scale and the targets' transforms are estimated from a sample of the training rows.

    A run that was begun in formats 1 to 4 uses all of them. methods/targets.py has those transforms.
    """
    return first_format > 4


def reads_networks_as_published(first_format: int) -> bool:
    """Whether a run that was begun in this format reads a network as its makers do. An older run keeps its own way.

    In an older run, the features of any model from transformers are its first token and the mean of the others, and
    their checksum covers weights that were drawn at random. Images are decoded alike for all networks, at a size that
    the patches need not divide. A timm tag in `model.encoder` names no weights.
    """
    return first_format > 3


FORMER_CACHES = {
    "scans": r"[0-9a-f]{20}\.(json|lock)",
    "features": r"[0-9a-f]{20}\.(npy|lock)",
    "packs": r"[0-9a-f]{20}-\d+px-\w+-\w+",
}
"""For each folder of the cache, a pattern for the names of what earlier releases kept there, which nothing reads."""


# --- Checkpoints and models ---


def checkpoint(stored_format: int, tensors: dict[str, Any], optimised: list[str]) -> dict[str, Any]:
    """Give a checkpoint's tensors today's names. `optimised` names the parameters that the optimiser holds today.

    Today a name is `model.PATH` or `optimizer.PATH.STATE`, where PATH leads to a tensor within the training objective.
    Up to format 3, the module `clusterer` lay at the top, and not below `phases`. Format 1 also had no `terms`, and it
    wrote `optimizer.NUMBER.STATE`, where the parameters were numbered with any cluster centres first.
    """
    if stored_format > 1:
        old_home = re.compile(r"^(\w+)\.clusterer\.")
        return {old_home.sub(r"\1.phases.clusterer.", name): tensor for name, tensor in tensors.items()}
    new_prefixes = {
        "decoder": "terms.reconstruction.",
        "heads": "terms.supervised.",
        "centres": "phases.clusterer.",
        "targets": "phases.clusterer.",
    }
    by_number = sorted(optimised, key=lambda name: name != "phases.clusterer.centres")
    renamed = {}
    for stored_name, tensor in tensors.items():
        owner, name_or_number, *rest = stored_name.split(".")
        if owner == "model":
            name = new_prefixes.get(name_or_number, "") + name_or_number
        else:
            name = by_number[int(name_or_number)]
        renamed[".".join([owner, name, *rest])] = tensor
    return renamed


def model(description: dict[str, Any], shared: dict[str, Any]) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Return a model's stages and their arrays, from model.json (`description`) and probes.safetensors (`shared`).

    Format 1 had no list of stages. It had a fixed key for each, and named the arrays by their kind of stage or by
    their task, where today they are named by their stage's position: `eraser.mean` becomes, say, `2.mean`.
    """
    if description["format"] > 1:
        return description["stages"], shared

    if description["preprocessing"]:
        stages = {"table": description["preprocessing"]}
    else:
        first_network = description.get("backbone") or description["encoder"]
        size = first_network["input_shape"][-1]
        stages = {"images": {"size": size, "decode_size": description["decode_size"] or size}}
    stages |= {kind: description[kind] for kind in ("backbone", "encoder") if description.get(kind)}
    owners = {name: name.partition(".")[0] for name in shared}  # a kind of stage, or the task of one of the heads
    stages |= {kind: {} for kind in ("eraser", "clusters") if kind in owners.values()}
    if "clusters" not in stages:
        stages["heads"] = {"tasks": description["tasks"], "certificates": {}}

    arrays = {}
    for name, owner in owners.items():
        kind = owner if owner in stages else "heads"
        position = list(stages).index(kind)
        own_name = name.removeprefix(f"{kind}.")
        arrays[f"{position}.{own_name}"] = shared[name]
    return [{"kind": kind, "settings": settings} for kind, settings in stages.items()], arrays


@dataclass(frozen=True)
class SearchedHead:
    """A head from the old search, which had no confidence. Its score is linear in P(label, group | x)."""

    label: Any
    """The probe that gives P(label | x), for a binary label."""
    groups: Sequence[Any]
    """For each of the two labels, the probe that gives P(group | x, label)."""
    weights: Any
    """The score's weight for each label and group, [2, groups]."""
    certificate = None

    @classmethod
    def stored_in(cls, arrays: dict[str, Any], read_probe: Callable[[str], Any]) -> "SearchedHead | None":
        """Return the head that these arrays hold, or None if they hold a head of another kind.

        `read_probe` builds a probe from the arrays whose names start with the prefix that it is given.
        """
        if "weights" not in arrays:
            return None
        return cls(read_probe("label/"), [read_probe("group0/"), read_probe("group1/")], arrays["weights"])

    def answer(self, x: Any) -> tuple[Any, None]:
        """Return the two classes' scores [n, 2] for embeddings x [n, dim].

        The second result, where other heads may give calibrated probabilities, is None.
        """
        from ccl_dist.core.arrays import namespace

        p_label = self.label.probabilities(x)  # [n, 2]
        weights = self.weights / abs(self.weights).max().clip(min=1)  # so that the margin lies between -1 and 1
        # [n, 1]: the expected weight, over the labels y and the groups. Above 0, the positive class wins.
        margin = sum(p_label[:, y, None] * (self.groups[y].probabilities(x) @ weights[y, :, None]) for y in (0, 1))
        return namespace(x).concatenate([1 - margin, 1 + margin], axis=1) / 2, None

    def to_arrays(self) -> dict[str, Any]:
        probes = {"label": self.label, "group0": self.groups[0], "group1": self.groups[1]}
        arrays = {f"{name}/{key}": array for name, probe in probes.items() for key, array in probe.to_arrays().items()}
        return arrays | {"weights": self.weights}


# --- Saved estimators ---


class _Record:
    """Stands in for a pickled class that is gone, and keeps the fields of its instance."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state.get("__dict__", state))  # pydantic wraps them


def with_later_fields(state: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    """Give the pickled state of a pydantic model the default of each of today's `fields` that it lacks."""
    defaults = {name: field.default for name, field in fields.items() if not field.is_required()}
    return state | {"__dict__": defaults | state["__dict__"]}


def encoder_state(state: dict[str, Any]) -> dict[str, Any]:
    """Migrate the attributes of a pickled `FairEncoder`.

    An old one has fewer arguments. Its `_origin`, the facts for its model card, is an object where today it is a dict.
    """
    if isinstance(state.get("_origin"), _Record):
        origin = vars(state["_origin"])
        recipe = origin.pop("recipe")
        start = recipe.model.weights or recipe.model.backbone  # the pretrained network that training began from
        state["_origin"] = origin | {"method": recipe.method, "seed": recipe.seed, "start": start, "limits": {}}
    return {"max_dp": None, "confidence": 0.95} | state


def classifier_state(state: dict[str, Any]) -> dict[str, Any]:
    """Migrate the attributes of a pickled `FairClassifier`, which has `head_` once it is fitted.

    An old one has fewer arguments, and it neither checked nor blanked the columns of a user's estimator.
    """
    fitted: dict[str, Any] = {"_checked": None, "_constants": {}} if "head_" in state else {}
    return dict.fromkeys(["pos_label", "min_recall", "keep"]) | fitted | state


def certificate(content: dict[str, Any]) -> dict[str, Any]:
    """Migrate a certificate.

    An old one names no positive class. A cross-fitted one covered five separate models, whose mean is served, so it
    gets a proviso.
    """
    proviso = "It is about five models, whose mean is served and may not keep to it. Fit again."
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
"""For each module that is gone and that a saved estimator may name, today's `module:name` of each of its classes."""


class PickledModules:
    """An import hook that lets `pickle` import the modules in `_PICKLED`.

    Python asks it only after every real module has been searched.
    """

    @classmethod
    def install(cls) -> None:
        sys.meta_path.append(cls())

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        """Claim a module in `_PICKLED`, or a package that one of them lay in."""
        is_old = "." in name and any(f"ccl_dist.{old}.".startswith(f"{name}.") for old in _PICKLED)
        return ModuleSpec(name, self, is_package=True) if is_old else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Leave it to Python to make an empty module."""

    def exec_module(self, module: ModuleType) -> None:
        """Fill the empty module with today's classes, under their old names."""
        for name, path in _PICKLED.get(module.__name__.removeprefix("ccl_dist."), {}).items():
            home, _, attribute = path.partition(":")
            setattr(module, name, getattr(import_module(f"ccl_dist.{home}"), attribute))
