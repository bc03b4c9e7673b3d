"""A run folder: its files, its lock, its status, and whether a command may continue it."""

import shlex
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import Timeout

from ccl_dist.core import migrations
from ccl_dist.core.config import Config, DataConfig
from ccl_dist.core.config_files import Request, dump_config, keys_that_may_change, result_settings
from ccl_dist.core.errors import UserError
from ccl_dist.core.fields import MayChange
from ccl_dist.core.storage import FORMAT, locked, read_json, remove_partials, write_bytes, write_json, write_text

CONTENTS = """config.yaml data.json metrics.json model.json predictions.csv report.html log.txt encoder.safetensors
probes.safetensors test.safetensors clusters.safetensors backbone.safetensors leace.safetensors seen.safetensors
assignments.csv split.csv tensorboard checkpoints""".split()
PLUGIN_CODE = "code of a plug-in"
WEIGHTS = "pretrained weights"
"""These two are among a run's fingerprints."""
_NOT_ALWAYS_KEPT = (PLUGIN_CODE, "names or units")
_NETWORKS = ("model.encoder", "model.backbone", "distill.teacher")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def finished_at(cls, path: Path) -> "RunFolder":
        folder = cls(path)
        if not folder.exists():
            raise UserError(f"{path} is not a run folder: it has no run.json. Give the `out` of a run.", code="no-run")
        if not folder.is_finished():
            raise UserError(
                f"The run in {path} has not finished. Run its command again to continue it.", code="unfinished-run"
            )
        return folder

    def exists(self) -> bool:
        return (self.path / "run.json").is_file()

    def is_finished(self) -> bool:
        return self.status().get("state") == "finished" and (self.path / "metrics.json").is_file()

    def is_done(self, config: Config) -> bool:
        """Whether `config` would find nothing left to do here."""
        return self.is_finished() and not self.changes(config)

    def config(self) -> Config:
        return Request.of(self.path / "config.yaml").config

    def read(self, name: str) -> dict[str, Any]:
        return migrations.run_file(name, read_json(self.path / name))

    def write(self, name: str, content: Mapping[str, Any]) -> None:
        write_json(self.path / name, content)

    def read_arrays(self, name: str) -> dict[str, Any]:
        from safetensors import SafetensorError
        from safetensors.numpy import load_file

        try:
            return load_file(self.path / name)
        except (SafetensorError, OSError) as error:
            remedy = "Delete metrics.json and run the command again."
            raise UserError(f"{self.path / name} is missing or damaged. {remedy}", code="damaged-run") from error

    def write_arrays(self, name: str, arrays: dict[str, Any]) -> None:
        """They are read only with the run's JSON files, whose format covers them."""
        from safetensors.numpy import save

        write_bytes(self.path / name, save(arrays))

    def status(self) -> dict[str, Any]:
        """`state` (running, stopped, failed or finished), `step`, `total`, `error`, and the provenance."""
        return self.read("run.json") if self.exists() else {}

    def update(self, **fields: Any) -> None:
        self.write("run.json", self.status() | fields)

    def begin(self, config: Config, **fields: Any) -> None:
        """Mark the run as under way, so that earlier results are not taken for this config's."""
        if (self.path / "config.yaml").is_file() and self.changes(config):
            fields["trackers"] = {}  # other settings are another entry
        self.update(**{"first_format": self.first_format()} | fields, state="running", error=None)
        write_text(self.path / "config.yaml", dump_config(config.model_copy(update={"out": self.path})))
        for stale in ("metrics.json", "predictions.csv", "assignments.csv", "report.html"):
            (self.path / stale).unlink(missing_ok=True)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder. The lock is the operating system's, so it ends with the process."""
        self.path.mkdir(parents=True, exist_ok=True)
        with ExitStack() as held:
            try:
                held.enter_context(locked(self.path / ".lock", timeout=3))  # a killed job takes a moment to go
            except Timeout:
                raise UserError(
                    f"Another job is writing {self.path}. Wait for it, or choose another `out`.", code="busy"
                ) from None
            remove_partials(self.path)
            yield

    def is_locked(self) -> bool:
        try:
            with locked(self.path / ".lock", timeout=0):
                return False
        except Timeout:
            return True

    def saved_step(self) -> int:
        """The step of the newest checkpoint."""
        return max((int(path.stem[5:]) for path in self.path.glob("checkpoints/step-*[0-9].safetensors")), default=0)

    def has_work(self) -> bool:
        """Whether there are results or saved steps to keep."""
        return self.is_finished() or self.saved_step() > 0

    def method_title(self) -> str:
        """What reports call the run's method. An untrained encoder with pretrained weights is not random."""
        config = self.config()
        is_pretrained = WEIGHTS in self.status()["fingerprints"] and not config.model.backbone
        return "frozen" if config.method == "random" and is_pretrained else config.method

    def first_format(self) -> int:
        """The format of the release that began this run's work, which decides how it reads its networks and data."""
        return self.status()["first_format"] if self.exists() and self.has_work() else FORMAT

    def data_as_read(self, data: DataConfig) -> DataConfig:
        """`data`, with what this run settled about its files, if it has any work to keep."""
        if not (self.path / "data.json").is_file() or not self.has_work():
            return data
        summary, first_format = self.read("data.json"), self.first_format()
        settled = migrations.reading(data.not_missing, summary) | migrations.listing(first_format, data.source)
        settled |= {} if data.encoding else migrations.guessed_encoding(first_format, summary)
        return data.model_copy(update=settled).as_formerly(migrations.screening(first_format, summary))

    def changes(self, config: Config) -> dict[str, tuple[Any, Any]]:
        """The settings that would change this run's results, each with its old and new value."""
        old, new = result_settings(self.config()), result_settings(config)
        pairs = {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}
        return {key: pair for key, pair in pairs.items() if not _has_only_moved(key, *pair)}

    def settle(self, request: Request) -> Config:
        """The config for `request` in this folder. Neither a new default nor a changed preset alters a stored run."""
        if not self.exists() or not self.has_work():
            return request.config
        request = Request(migrations.former_defaults(self.first_format())) | request
        if "eval.confidence" not in request.settings and (stored := self.config().eval).limits:
            request = request.but({"eval.confidence": stored.confidence})
        if "train.norm_rows" not in request.settings.keys() - request.preset:
            request = request.but({"train.norm_rows": self.config().train.norm_rows})
        if "train.pretrained_lr" not in request.settings:
            request = request.but({"train.pretrained_lr": self.config().train.pretrained_lr})
        config = request.config
        unasked = {key: pair for key, pair in self.changes(config).items() if key in request.preset}
        if self.is_finished() and not self.conflicts(config) and (keys := [*filter(_is_eval, unasked)]):
            found = ", ".join(f"{key}={unasked[key][0]} where the preset has {unasked[key][1]}" for key in keys)
            raise UserError(
                f"The results in {self.path} have {found}. Add that value to replace them, choose another `out`, or "
                f"keep them with `{self._own_command}`.",
                code="other-results",
            )
        return config

    @property
    def _own_command(self) -> str:
        return shlex.join(["ccl", "train", str(self.path / "config.yaml")])

    def conflicts(self, config: Config) -> list[str]:
        """The changes under which the saved steps would not stand."""
        changes = self.changes(config).items()
        return [f"{key}: {old!r} -> {new!r}" for key, (old, new) in changes if not _may_change(key, config)]

    def check(self, config: Config, fingerprints: Mapping[str, str] | None = None) -> None:
        """Refuse to continue with a config or data under which the saved work would mean something else."""
        if not self.exists():
            if taken := [name for name in CONTENTS if (self.path / name).exists()]:
                raise UserError(
                    f"{self.path} is not a run folder, and its {taken[0]} would be lost. Choose another `out`.",
                    code="output-exists",
                )
            return
        if not self.has_work():
            return
        differences = self.conflicts(config)
        stored = self.status()["fingerprints"]
        if not differences and fingerprints is not None:
            parts = (part for part in stored | fingerprints if part in stored or part not in _NOT_ALWAYS_KEPT)
            differences = [f"the {part} changed" for part in parts if stored.get(part) != fingerprints.get(part)]
        if differences:
            raise UserError(
                f"{self.path} holds a run with other settings or data:\n  " + "\n  ".join(differences) + "\n"
                f"Choose another `out`, or resume it as it was with `{self._own_command}`. To probe it for another "
                "label, use `ccl eval`.",
                code="other-run",
            )


def _may_change(key: str, config: Config) -> bool:
    """Whether a setting that changes the results still lets the saved steps stand."""
    if key in ("train.epochs", "train.steps"):
        return config.train.schedule == "constant" and not config.clusters
    return key in keys_that_may_change(MayChange.ON_RESUMING)


def _has_only_moved(key: str, old: Any, new: Any) -> bool:
    """Whether a network's folder is named by another path. The fingerprint of its weights catches other content."""
    if key not in _NETWORKS or not (old and new):
        return False
    was_no_architecture = "/" in old or Path(old).is_dir()
    return was_no_architecture and Path(new).is_absolute() and Path(new).is_dir()


def _is_eval(key: str) -> bool:
    return key.startswith("eval.")


def find_runs(root: Path) -> list[RunFolder]:
    """The run at `root`, or else every run below it."""
    if RunFolder(root).exists():
        return [RunFolder(root)]
    return [run for child in sorted(root.iterdir()) if child.is_dir() for run in find_runs(child)]
