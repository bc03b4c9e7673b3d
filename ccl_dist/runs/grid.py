"""The points of a sweep: those of a sweep file, of `ccl compare` and of `ccl tradeoff`."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, ValidationError, model_validator

from ccl_dist.core import migrations
from ccl_dist.core.config import Config
from ccl_dist.core.config_files import (
    CONFIGS,
    Request,
    Settings,
    build_config,
    flat_settings,
    flatten,
    override_value,
    parse_overrides,
    read_yaml,
    refuse_unused,
)
from ccl_dist.core.errors import UserError, did_you_mean
from ccl_dist.core.fields import Count, Location, Names, Natural, Section, explain
from ccl_dist.core.methods import REFERENCE, implies_clusters
from ccl_dist.core.run_folder import RunFolder
from ccl_dist.core.storage import FORMAT, slug
from ccl_dist.metrics.comparison import Selection

MAX_POINTS = 10_000
CERTIFIED = "certified-"
"""Starts the names of a trade-off's points that have a limit."""


def _minutes(value: Any) -> Any:
    """Any of SLURM's forms of a duration: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    if not (form := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", str(value))):
        raise ValueError("it should be minutes, or a duration such as 4:00:00 or 2-00")
    parts = [int(part) for part in form[2].split(":")]
    hours, minutes, seconds = ([*parts, 0, 0] if form[1] or len(parts) == 3 else [0, *parts, 0])[:3]
    return math.ceil((int(form[1] or 0) * 24 + hours) * 60 + minutes + seconds / 60)


Word = Annotated[str, Field(pattern=r"^[^\n\r]+$")]


class Slurm(Section):
    partition: Word | None = None
    """As for sbatch."""
    account: Word | None = None
    """As for sbatch."""
    qos: Word | None = None
    """As for sbatch."""
    constraint: Word | None = None
    """As for sbatch."""
    nodes: Count = 1
    """For each point."""
    gpus_per_node: Natural = 0
    """All of a node's tasks see these, and each uses one."""
    gpus_per_task: Natural = 0
    """1 asks for a GPU for each task, instead of `gpus_per_node`."""
    tasks_per_node: Count | None = None
    """Default: one for each of `gpus_per_node`, or one."""
    cpus_per_task: Count = 4
    """Cores for each task."""
    time: Annotated[Count, BeforeValidator(_minutes)] = 60
    """The limit for one attempt. A run that needs longer saves and requeues itself."""
    memory: Annotated[str, Field(pattern=r"^\d+[KMGT]?B?$")] | None = None
    """For each node, as in 32G."""
    warning_seconds: Count = 120
    """How long before the limit a run is told to save."""
    max_parallel: Count = 256
    """The most jobs of one array that run at a time."""
    pack_jobs: Count = 8
    """The jobs that [prepare images](many-images.md#preparing-the-images) beforehand. Each is one task on one node."""
    setup: Names = Field(default=[])
    """Shell lines that run before the job, such as `module load cuda`."""
    extra: dict[Annotated[str, Field(pattern=r"^[a-z][a-z_-]*$")], Word] = Field(default={})
    """Further sbatch options, such as `mail-type: END` or `exclusive: true`."""

    @property
    def ranks(self) -> int:
        """Of one point's job."""
        return self.nodes * (self.tasks_per_node or self.gpus_per_node or 1)

    @model_validator(mode="after")
    def _refuse_impossible_combinations(self) -> Self:
        # SLURM may send the warning up to a minute early.
        if 60 * self.time <= self.warning_seconds + 60:
            raise ValueError(
                "slurm.time must be over a minute more than slurm.warning_seconds, or no step would be taken"
            )
        if self.gpus_per_task > 1 or (self.gpus_per_task and self.gpus_per_node):
            raise ValueError("each task uses one GPU: set slurm.gpus_per_node, or slurm.gpus_per_task=1, not both")
        if self.gpus_per_node and (self.tasks_per_node or self.gpus_per_node) != self.gpus_per_node:
            raise ValueError("slurm.tasks_per_node must equal slurm.gpus_per_node, since each task uses one GPU")
        return self


class SweepFile(Section):
    format: Natural = FORMAT
    """The version of the sweep format."""
    config: str | None = None
    """The preset or YAML file that every point starts from. It may also be a key of the grid."""
    out: Location | None = None
    """Default: runs/<the sweep file's name>."""
    set: dict[str, Any] = Field(default={})
    """Settings for all points."""
    grid: dict[str, Any] = Field(default={})
    """Each key's values. Every combination is a point."""
    points: list[dict[str, Any]] = Field(default=[{}], min_length=1)
    """A list of settings, each of which is combined with the whole grid."""
    seeds: Count | list[Natural] | None = None
    """How many, or which."""
    select: str | None = None
    """The [rule](evaluation.md#selecting-a-setting) by which reports select each method's setting, as in `dp<=0.05`."""
    slurm: Slurm = Slurm()


@dataclass(frozen=True)
class Sweep:
    folder: Path
    slurm: Slurm
    points: dict[str, Config]
    """By the name of the run folder."""
    select: str | None = None
    """The rule that the folder is to state. The empty one withdraws it, and None leaves it as it is."""

    @classmethod
    def of(cls, folder: Path, requests: Mapping[str, Request], slurm: Slurm, select: str | None = None) -> "Sweep":
        refuse_unused(list(requests.values()))
        # A new point gets the defaults of the oldest, or the two would be tested on different rows.
        oldest = min((RunFolder(folder / name).first_format() for name in requests), default=FORMAT)
        former = Request(migrations.former_defaults(oldest))
        placed = {name: (former | request).but({"out": folder / name}) for name, request in requests.items()}
        return cls(
            folder, slurm, {name: RunFolder(folder / name).settle(each) for name, each in placed.items()}, select
        )


def shipped_sweeps() -> dict[str, Path]:
    return {path.stem: path for path in sorted((CONFIGS / "sweeps").glob("*.yaml"))}


def load_sweep(source: str, overrides: Iterable[str] = ()) -> Sweep:
    """An override names a key of the sweep file (`out`, `seeds`, `slurm.time`, `grid.train.lr`) or of the config."""
    path = Path(source) if Path(source).is_file() else shipped_sweeps().get(source.removesuffix(".yaml"))
    if path is None:
        raise UserError(
            f"{source!r} is neither a file nor a shipped sweep. {did_you_mean(source, shipped_sweeps())}",
            code="no-sweep",
        )
    content, pinned = {key: value for key, value in read_yaml(path).items() if value is not None}, []
    for override in overrides:
        key, _, text = override.partition("=")
        section, _, name = key.partition(".")
        if section in ("slurm", "grid") and name:
            content[section] = {**content.get(section, {}), name: override_value(key, text)}
        elif key == "config":
            content["grid"] = {**content.get("grid", {}), key: override_value(key, text)}
        elif key in SweepFile.model_fields:
            content[key] = override_value(key, text)
        else:
            pinned.append(override)
    file = _validated(content, path)
    Selection.parse(file.select)  # so that a mistake shows before the runs, and not after
    folder = file.out or Path("runs", slug(path.stem)).absolute()
    return Sweep.of(folder, _points(file, path, folder, parse_overrides(pinned)), file.slurm, file.select or "")


def slurm_of(overrides: Iterable[str], is_wanted: bool) -> tuple[Slurm, list[str]]:
    """What the `slurm.*` overrides say, and the other overrides."""
    settings, others = {}, []
    for override in overrides:
        key, _, text = override.partition("=")
        if key.startswith("slurm."):
            settings[key.removeprefix("slurm.")] = override_value(key, text)
        else:
            others.append(override)
    if settings and not is_wanted:
        raise UserError(
            f"slurm.{next(iter(settings))} has no effect on runs on this machine. Add --slurm.", code="no-effect"
        )
    return _validated({"slurm": settings}, "the command line").slurm, others


def _validated(content: dict[str, Any], path: Path | str) -> SweepFile:
    try:
        return SweepFile.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        if first["type"] == "extra_forbidden":
            known = [*SweepFile.model_fields, *(f"slurm.{key}" for key in Slurm.model_fields)]
            key = ".".join(map(str, first["loc"]))
            raise UserError(f"Unknown key {key!r} in {path}. {did_you_mean(key, known)}", code="unknown-key") from None
        raise UserError(
            f"{path}: {first['msg'] if first['loc'] == ('slurm',) else explain(error)}", code="bad-setting"
        ) from None


def _points(file: SweepFile, path: Path, folder: Path, pinned: Settings) -> dict[str, Request]:
    def dotted(settings: Settings) -> Settings:
        rest = {key: value for key, value in settings.items() if key != "config"}
        return flatten(rest, str(path)) | {key: value for key, value in settings.items() if key == "config"}

    grid = {key: values if isinstance(values, list) else [values] for key, values in dotted(file.grid).items()}
    if file.seeds is not None:
        grid["seed"] = file.seeds if isinstance(file.seeds, list) else range(file.seeds)  # type: ignore[assignment]
    if not 0 < (count := len(file.points) * math.prod(map(len, grid.values()))) <= MAX_POINTS:
        raise UserError(
            f"{path} has {count:,} points, and must have 1 to {MAX_POINTS:,}. Check its lists of values.",
            code="point-count",
        )

    @cache
    def bases(name: str) -> Request:
        return Request.of(path.parent / name if (path.parent / name).is_file() else name)

    points: dict[str, Request] = {}
    for listed, values in itertools.product(file.points, itertools.product(*grid.values())):
        varied = dotted(listed) | dict(zip(grid, values, strict=True))
        base_name = varied.pop("config", file.config)
        if not isinstance(base_name, str):
            raise UserError(f"{path} names no config. Add a line such as `config: adult`.", code="no-config")
        common = bases(base_name).but({"eval.report": False}) | Request.typed_in(dotted(file.set) | pinned)
        request = common | Request.typed_in(varied | pinned)
        try:
            config = request.config
        except UserError as error:
            raise UserError(f"{path}, at the point {varied}: {error.message}", error.code) from None
        name = _name(config, common.settings, varied.keys() - {"method", "seed"}, folder)
        if points.setdefault(name, request).config != config:
            raise UserError(
                f"Two different points of {path} would share {name!r}. Give their configs a `name` each.",
                code="same-folder",
            )
    return points


def _name(config: Config, common: Settings, varied: set[str], folder: Path) -> str:
    """What sets a point apart from the base, so that a new value or key in the grid renames no other point.

    If a default has changed since the sweep ran, its folders name that key the other way round, and are kept.
    """
    settings = flat_settings(config)

    def name(keys: set[str]) -> str:
        parts = [f"{key}={settings.get(key)}" for key in sorted(keys)]
        return slug(",".join([f"{config.name}-{config.method}", *parts, f"seed={config.seed}"]))

    def holds_this_point(name: str) -> bool:
        run = RunFolder(folder / name)
        stored = flat_settings(run.config()) if run.has_work() else None
        return stored is not None and all(stored.get(key) == settings.get(key) for key in varied)

    telling = {key for key in varied if not _is_as_in_base(config, common, key)}
    fresh = name(varied if RunFolder(folder / name(telling)).has_work() else telling)
    return next(filter(holds_this_point, map(name, [telling, *(telling ^ {key} for key in sorted(varied))])), fresh)


def _is_as_in_base(config: Config, common: Settings, key: str) -> bool:
    settings = flat_settings(config)
    settings.pop(key, None)
    try:
        return build_config(settings | {k: v for k, v in common.items() if k == key}) == config
    except UserError:  # the base's value does not even fit the rest of this point
        return False


def plan_comparison(request: Request, methods: list[str], seeds: int, folds: int | None, slurm: Slurm) -> Sweep:
    """The runs lie side by side, where `ccl train` puts them by default. Each fold's run takes the next seed."""
    if any(map(implies_clusters, methods)) or request.config.clusters:
        request = request.but({"data.purpose": "cluster"})
    config, points = request.config, {}
    if folds and config.clusters:
        raise UserError("A clustering is scored on all its rows, so it has no folds. Drop --folds.", code="no-folds")
    for number in range(seeds * (folds or 1)):
        settings, name = {"seed": config.seed + number, "eval.report": False}, f"seed{config.seed + number}"
        split = {"data.fold": number % folds, "data.test_fraction": 1 / folds} if folds else {}
        name += f"-fold{number % folds}of{folds}" if folds else ""
        for method in methods or [REFERENCE, config.method, config.untrained_method]:
            points[f"{method}-{name}"] = request.but({"method": method, **settings, **split})
    return Sweep.of(config.out or config.folder.parent, points, slurm)


def plan_tradeoff(request: Request, strengths: list[str], limits: list[str], seeds: int, slurm: Slurm) -> Sweep:
    """The inputs, LEACE on them, each hiding method at each strength, and `hide` at each certified limit."""
    config = request.config
    if not config.data.label or config.clusters:
        raise UserError(
            "A trade-off needs a task to score. Set data.label, and a method other than cluster.", code="no-label"
        )
    lines: dict[str, Settings] = {"inputs": {"method": "raw"}, "leace": {"method": "raw", "eval.erase": True}}
    for method, given in itertools.product(("hide", "adversarial"), strengths):
        strength = request.but({"hide.strength": given}).config.hide.strength
        lines[f"{method}-{strength:g}"] = {"method": method, "hide.strength": strength}
    common = request.but({"eval.erase": False, "eval.leakage": True, "eval.report": False, "hide.max_dp": None})
    for given in [*limits, *map(str, filter(None, [config.hide.max_dp]))]:
        limit = common.but(settings := {"method": "hide", "hide.max_dp": given}).config.hide.max_dp
        lines[f"{CERTIFIED}{limit:g}"] = settings
    points = {
        f"{name}-seed{seed}": common.but(settings | {"seed": seed})
        for seed in range(config.seed, config.seed + seeds)
        for name, settings in lines.items()
    }
    return Sweep.of(config.out or config.folder.parent / "tradeoff", points, slurm)
