"""Plans the points of a sweep, from a sweep file or for `ccl compare` and `ccl tradeoff`.

A `Request` is the settings that are asked for, before they are checked and become a `Config`. `a | b` lays request b
over request a, and `a.but(settings)` does so with settings that the command chose, and the user did not type.
"""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
    """Convert a duration to whole minutes, from any of SLURM's forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    form = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", str(value))
    if not form:
        raise ValueError("it should be minutes, or a duration such as 4:00:00 or 2-00")
    days, clock = form.groups()
    parts = [int(part) for part in clock.split(":")]
    if not days and len(parts) < 3:  # it starts with minutes
        parts.insert(0, 0)
    hours, minutes, seconds = [*parts, 0, 0][:3]
    return math.ceil((int(days or 0) * 24 + hours) * 60 + minutes + seconds / 60)


Word = Annotated[str, Field(pattern=r"^[^\n\r]+$")]
"""The value of an sbatch option: any text without a line break."""


class Slurm(Section):
    """What each job of a sweep asks SLURM for."""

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
        """The number of ranks in one point's job."""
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
    """The content of a sweep's YAML file."""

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
    """A set of runs, whose folders lie side by side in `folder`."""

    folder: Path
    slurm: Slurm
    points: dict[str, Config]
    """Each run's config, by the name of its folder."""
    select: str | None = None
    """The selection rule to store in the folder. The empty string withdraws a stored rule, and None leaves it."""

    @classmethod
    def of(cls, folder: Path, requests: Mapping[str, Request], slurm: Slurm, select: str | None = None) -> "Sweep":
        """Give each request the folder of its name, and resolve it into a config."""
        refuse_unused(list(requests.values()))
        # Some defaults differ between releases. A new point gets those under which the oldest stored point was begun,
        # or the two would be tested on different rows.
        oldest_format = min((RunFolder(folder / name).first_format() for name in requests), default=FORMAT)
        former_defaults = Request(migrations.former_defaults(oldest_format))
        points = {}
        for name, request in requests.items():
            placed = (former_defaults | request).but({"out": folder / name})
            points[name] = RunFolder(folder / name).settle(placed)  # no changed default or preset alters a stored run
        return cls(folder, slurm, points, select)


def shipped_sweeps() -> dict[str, Path]:
    return {path.stem: path for path in sorted((CONFIGS / "sweeps").glob("*.yaml"))}


def load_sweep(source: str, overrides: Iterable[str] = ()) -> Sweep:
    """Read a sweep file, given by its path or by the name of a shipped one.

    An override names a key of the sweep file (`out`, `seeds`, `slurm.time`, `grid.train.lr`), or else a key of the
    config, which is then pinned at every point.
    """
    path = Path(source) if Path(source).is_file() else shipped_sweeps().get(source.removesuffix(".yaml"))
    if path is None:
        raise UserError(
            f"{source!r} is neither a file nor a shipped sweep. {did_you_mean(source, shipped_sweeps())}",
            code="no-sweep",
        )
    content = {key: value for key, value in read_yaml(path).items() if value is not None}
    pinned = []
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
    requests = _points(file, path, folder, parse_overrides(pinned))
    return Sweep.of(folder, requests, file.slurm, select=file.select or "")


def slurm_of(overrides: Iterable[str], is_wanted: bool) -> tuple[Slurm, list[str]]:
    """Return the settings that the `slurm.*` overrides make, and the other overrides.

    `is_wanted` says whether the command has `--slurm`. Without it, a `slurm.*` override is refused.
    """
    settings = {}
    others = []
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
    """Check the content of a sweep file, and report its first mistake. `path` says in a message where it came from."""
    try:
        return SweepFile.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        if first["type"] == "extra_forbidden":
            known = [*SweepFile.model_fields, *(f"slurm.{key}" for key in Slurm.model_fields)]
            key = ".".join(map(str, first["loc"]))
            raise UserError(f"Unknown key {key!r} in {path}. {did_you_mean(key, known)}", code="unknown-key") from None
        reason = first["msg"] if first["loc"] == ("slurm",) else explain(error)
        raise UserError(f"{path}: {reason}", code="bad-setting") from None


def _points(file: SweepFile, path: Path, folder: Path, pinned: Settings) -> dict[str, Request]:
    """Return the request of each point of the file, by the name of its folder. `pinned` overrides the file."""

    @cache
    def base_request(name: str) -> Request:
        beside_the_file = path.parent / name
        return Request.of(beside_the_file if beside_the_file.is_file() else name)

    points: dict[str, Request] = {}
    for varied in _combinations(file, path):
        base_name = varied.pop("config", file.config)
        if not isinstance(base_name, str):
            raise UserError(f"{path} names no config. Add a line such as `config: adult`.", code="no-config")
        base = base_request(base_name).but({"eval.report": False})
        common = base | Request.typed_in(_dotted(file.set, path) | pinned)
        request = common | Request.typed_in(varied | pinned)
        try:
            config = request.config
        except UserError as error:
            raise UserError(f"{path}, at the point {varied}: {error.message}", error.code) from None
        naming_keys = varied.keys() - {"method", "seed"}  # those two are in every name anyway
        name = _name(config, common.settings, naming_keys, folder)
        if points.setdefault(name, request).config != config:
            raise UserError(
                f"Two different points of {path} would share {name!r}. Give their configs a `name` each.",
                code="same-folder",
            )
    return points


def _combinations(file: SweepFile, path: Path) -> Iterator[Settings]:
    """Yield the settings that vary at each point: every listed point, with every combination of the grid and seeds."""
    grid: dict[str, Sequence[Any]] = {
        key: values if isinstance(values, list) else [values] for key, values in _dotted(file.grid, path).items()
    }
    if file.seeds is not None:
        grid["seed"] = file.seeds if isinstance(file.seeds, list) else range(file.seeds)
    count = len(file.points) * math.prod(map(len, grid.values()))
    if not 0 < count <= MAX_POINTS:
        raise UserError(
            f"{path} has {count:,} points, and must have 1 to {MAX_POINTS:,}. Check its lists of values.",
            code="point-count",
        )
    for listed in file.points:
        for values in itertools.product(*grid.values()):
            yield _dotted(listed, path) | dict(zip(grid, values, strict=True))


def _dotted(settings: Settings, path: Path) -> Settings:
    """Flatten nested settings into dotted keys. `config`, which is no key of a config, passes as it is."""
    flat = flatten({key: value for key, value in settings.items() if key != "config"}, str(path))
    return flat | {"config": settings["config"]} if "config" in settings else flat


def _name(config: Config, common: Settings, varied: set[str], folder: Path) -> str:
    """Name a point's folder, as in `adult-ccl,train.lr=0.01,seed=0`, after the keys that set it apart from the base.

    The base is `common`, the settings before the sweep varies any. `varied` has the keys that the sweep sets for this
    point, and `folder` is the sweep's. A key that has the base's value is left out of the name.

    A new value or key in the grid then renames no other point. If a default has changed since the sweep ran, an
    existing folder's name has that key where a new name would lack it, or the reverse. Such a folder is kept.
    """
    settings = flat_settings(config)

    def name_with(keys: set[str]) -> str:
        parts = [f"{key}={settings.get(key)}" for key in sorted(keys)]
        return slug(",".join([f"{config.name}-{config.method}", *parts, f"seed={config.seed}"]))

    def holds_this_point(name: str) -> bool:
        run = RunFolder(folder / name)
        if not run.has_work():
            return False
        stored = flat_settings(run.config())
        return all(stored.get(key) == settings.get(key) for key in varied)

    differing = {key for key in varied if not _is_as_in_base(config, common, key)}
    with_one_key_toggled = [differing ^ {key} for key in sorted(varied)]
    for keys in [differing, *with_one_key_toggled]:
        if holds_this_point(name_with(keys)):
            return name_with(keys)
    is_taken = RunFolder(folder / name_with(differing)).has_work()  # by another point
    return name_with(varied if is_taken else differing)


def _is_as_in_base(config: Config, common: Settings, key: str) -> bool:
    """Whether the point would be the same if `key` had its value in `common`, or else its default."""
    settings = flat_settings(config)
    settings.pop(key, None)
    if key in common:
        settings[key] = common[key]
    try:
        return build_config(settings) == config
    except UserError:  # the base's value does not even fit the rest of this point
        return False


def plan_comparison(request: Request, methods: list[str], seeds: int, folds: int | None, slurm: Slurm) -> Sweep:
    """Plan a run of each method for each seed and fold. Each fold's run takes the next seed.

    The runs lie side by side, where `ccl train` puts them by default.
    """
    if any(map(implies_clusters, methods)) or request.config.clusters:
        request = request.but({"data.purpose": "cluster"})
    config = request.config
    if folds and config.clusters:
        raise UserError("A clustering is scored on all its rows, so it has no folds. Drop --folds.", code="no-folds")
    points = {}
    for number in range(seeds * (folds or 1)):
        seed = config.seed + number
        settings: Settings = {"seed": seed, "eval.report": False}
        name = f"seed{seed}"
        if folds:
            fold = number % folds
            settings |= {"data.fold": fold, "data.test_fraction": 1 / folds}
            name += f"-fold{fold}of{folds}"
        for method in methods or [REFERENCE, config.method, config.untrained_method]:
            points[f"{method}-{name}"] = request.but({"method": method} | settings)
    return Sweep.of(config.out or config.folder.parent, points, slurm)


def plan_tradeoff(request: Request, strengths: list[str], limits: list[str], seeds: int, slurm: Slurm) -> Sweep:
    """Plan the runs that show what hiding costs, each with so many `seeds`.

    They probe the inputs as they are and after LEACE, and train each hiding method at each of the `strengths`, and
    `hide` at each of the `limits` on dp. Those are values of `hide.strength` and `hide.max_dp`, as they were typed.
    """
    config = request.config
    if not config.data.label or config.clusters:
        raise UserError(
            "A trade-off needs a task to score. Set data.label, and a method other than cluster.", code="no-label"
        )
    variants: dict[str, Settings] = {"inputs": {"method": "raw"}, "leace": {"method": "raw", "eval.erase": True}}
    for method, given in itertools.product(("hide", "adversarial"), strengths):
        strength = request.but({"hide.strength": given}).config.hide.strength  # parsed and checked
        variants[f"{method}-{strength:g}"] = {"method": method, "hide.strength": strength}
    common = request.but({"eval.erase": False, "eval.leakage": True, "eval.report": False, "hide.max_dp": None})
    if config.hide.max_dp:
        limits = [*limits, str(config.hide.max_dp)]
    for given in limits:
        settings = {"method": "hide", "hide.max_dp": given}
        limit = common.but(settings).config.hide.max_dp
        variants[f"{CERTIFIED}{limit:g}"] = settings
    points = {
        f"{name}-seed{seed}": common.but(settings | {"seed": seed})
        for seed in range(config.seed, config.seed + seeds)
        for name, settings in variants.items()
    }
    return Sweep.of(config.out or config.folder.parent / "tradeoff", points, slurm)
