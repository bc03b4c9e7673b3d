"""A run folder: its files, its lock, its status, and whether a command may continue it.

A run's "work" is its results or its checkpoints. Its "fingerprints" are hashes, by name, of what it was begun on: the
data, the pretrained weights and the user's own code. They lie in run.json, and show if any of those has changed.
"""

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
"""The files and folders that a run may write, besides run.json and its lock."""
PLUGIN_CODE = "code of a plug-in"
"""The name of a run's fingerprint of the user's own code."""
WEIGHTS = "pretrained weights"
"""The name of a run's fingerprint of the weights that it started from."""
_NETWORKS = ("model.encoder", "model.backbone", "distill.teacher")


@dataclass(frozen=True)
class RunFolder:
    """The folder of one run, which need not exist yet."""

    path: Path

    @classmethod
    def finished_at(cls, path: Path) -> "RunFolder":
        """Return the run at `path`, and refuse a folder that holds no finished run."""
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
        """Whether the run has finished, under settings that give the same results as `config`."""
        return self.is_finished() and not self.changes(config)

    def config(self) -> Config:
        """Read the config that the run stored."""
        return Request.of(self.path / "config.yaml").config

    def read(self, name: str) -> dict[str, Any]:
        """Read one of the run's JSON files, migrated to today's format."""
        return migrations.run_file(name, read_json(self.path / name))

    def write(self, name: str, content: Mapping[str, Any]) -> None:
        write_json(self.path / name, content)

    def read_arrays(self, name: str) -> dict[str, Any]:
        """Read one of the run's safetensors files, as numpy arrays by name."""
        from safetensors import SafetensorError
        from safetensors.numpy import load_file

        try:
            return load_file(self.path / name)
        except (SafetensorError, OSError) as error:
            remedy = "Delete metrics.json and run the command again."
            raise UserError(f"{self.path / name} is missing or damaged. {remedy}", code="damaged-run") from error

    def write_arrays(self, name: str, arrays: dict[str, Any]) -> None:
        """Write a safetensors file. It states no format, since it is read only with the JSON files, which do."""
        from safetensors.numpy import save

        write_bytes(self.path / name, save(arrays))

    def status(self) -> dict[str, Any]:
        """Return the content of run.json, or an empty dict before the run begins.

        It holds `state` (running, stopped, failed or finished), the `step` reached of a `total`, any `error`, the
        `fingerprints`, and the `provenance`: the hardware and the versions that the run was made with.
        """
        return self.read("run.json") if self.exists() else {}

    def update(self, **fields: Any) -> None:
        """Change these fields of run.json."""
        self.write("run.json", self.status() | fields)

    def begin(self, config: Config, **fields: Any) -> None:
        """Mark the run as running, add `fields` to run.json, and store `config`.

        Earlier results are deleted, so that they are not taken for this config's. Checkpoints stay.
        """
        if (self.path / "config.yaml").is_file() and self.changes(config):
            fields["trackers"] = {}  # with other settings, the run gets a new entry in each tracker
        fields = {"first_format": self.first_format()} | fields
        self.update(**fields, state="running", error=None)
        write_text(self.path / "config.yaml", dump_config(config.model_copy(update={"out": self.path})))
        for stale in ("metrics.json", "predictions.csv", "assignments.csv", "report.html"):
            (self.path / stale).unlink(missing_ok=True)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder's lock, or raise a `UserError` if another job has it.

        The folder is made if need be, and cleared of half-written files. The lock is the operating system's, so it
        ends with the process.
        """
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
        """Return the step of the newest checkpoint, or 0 if there is none."""
        checkpoints = self.path.glob("checkpoints/step-*[0-9].safetensors")
        return max((int(path.stem.removeprefix("step-")) for path in checkpoints), default=0)

    def has_work(self) -> bool:
        """Whether there are results or saved steps to keep."""
        return self.is_finished() or self.saved_step() > 0

    def method_title(self) -> str:
        """Return what reports call the run's method.

        That is its name, except that `random`, which trains nothing, is called `frozen` if its encoder is pretrained.
        """
        config = self.config()
        is_pretrained = WEIGHTS in self.status()["fingerprints"] and not config.model.backbone
        return "frozen" if config.method == "random" and is_pretrained else config.method

    def first_format(self) -> int:
        """Return the number of the storage format in which the run's work was begun, or today's if it has no work.

        That decides how the run reads its networks and data: see `migrations.py`.
        """
        return self.status()["first_format"] if self.exists() and self.has_work() else FORMAT

    def data_as_read(self, data: DataConfig) -> DataConfig:
        """Amend `data` so that the files are read as this run first read them, if the run has any work to keep."""
        if not (self.path / "data.json").is_file() or not self.has_work():
            return data
        return migrations.data_as_read(data, self.first_format(), self.read("data.json"))

    def changes(self, config: Config) -> dict[str, tuple[Any, Any]]:
        """Return the settings in `config` that would change this run's results, each with its old and new value."""
        stored = result_settings(self.config())
        wanted = result_settings(config)
        changes = {}
        for key in stored | wanted:
            old = stored.get(key)
            new = wanted.get(key)
            if old != new and not _has_only_moved(key, old, new):
                changes[key] = (old, new)
        return changes

    def settle(self, request: Request) -> Config:
        """Return the config for `request` in this folder. No new default or changed preset alters a stored run.

        If the folder has work, a setting that the request leaves open keeps the default that the run was begun under.
        A `UserError` is raised if a preset's `eval.*` values would replace finished results.
        """
        if not self.exists() or not self.has_work():
            return request.config
        request = Request(migrations.former_defaults(self.first_format())) | request
        kept = migrations.kept_settings(self.config(), request.settings.keys(), request.not_from_preset)
        request = request.but(kept)
        self._refuse_unasked_evaluation(request)
        return request.config

    def _refuse_unasked_evaluation(self, request: Request) -> None:
        """Refuse to replace finished results because of `eval.*` values that come from a preset, and not the user.

        If other settings conflict with the run as well, it is left to `check` to refuse those.
        """
        changes = self.changes(request.config)
        unasked = [
            f"{key}={old} where the preset has {new}"
            for key, (old, new) in changes.items()
            if key in request.preset and key.startswith("eval.")
        ]
        if unasked and self.is_finished() and not self.conflicts(request.config):
            raise UserError(
                f"The results in {self.path} have {', '.join(unasked)}. Add that value to replace them, choose another "
                f"`out`, or keep them with `{self._own_command}`.",
                code="other-results",
            )

    @property
    def _own_command(self) -> str:
        """The command that resumes the run with its stored config."""
        return shlex.join(["ccl", "train", str(self.path / "config.yaml")])

    def conflicts(self, config: Config) -> list[str]:
        """Describe each change in `config` that would make the saved steps invalid."""
        changes = self.changes(config).items()
        return [f"{key}: {old!r} -> {new!r}" for key, (old, new) in changes if not _may_change(key, config)]

    def check(self, config: Config, fingerprints: Mapping[str, str] | None = None) -> None:
        """Refuse to continue with a config or data under which the saved work would mean something else.

        `fingerprints` are those of the data, weights and code at hand. Without them, only the config is compared.
        A folder that is no run's is refused too, if it has a file that a run would overwrite.
        """
        if not self.exists():
            taken = [name for name in CONTENTS if (self.path / name).exists()]
            if taken:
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
            parts = migrations.comparable_fingerprints(stored, fingerprints)
            differences = [f"the {part} changed" for part in parts if stored.get(part) != fingerprints.get(part)]
        if differences:
            raise UserError(
                f"{self.path} holds a run with other settings or data:\n  " + "\n  ".join(differences) + "\n"
                f"Choose another `out`, or resume it as it was with `{self._own_command}`. To probe it for another "
                "label, use `ccl eval`.",
                code="other-run",
            )


def _may_change(key: str, config: Config) -> bool:
    """Whether the saved steps stay valid if this setting, which affects the results, takes another value."""
    if key in ("train.epochs", "train.steps"):  # a decaying rate, and a clustering's phases, depend on the length
        return config.train.schedule == "constant" and not config.clusters
    return key in keys_that_may_change(MayChange.ON_RESUMING)


def _has_only_moved(key: str, old: Any, new: Any) -> bool:
    """Whether this change only gives a network's folder another path.

    If the folder holds other weights, their fingerprint shows it.
    """
    if key not in _NETWORKS or not (old and new):
        return False
    was_folder_or_hub_name = "/" in old or Path(old).is_dir()
    return was_folder_or_hub_name and Path(new).is_absolute() and Path(new).is_dir()


def find_runs(root: Path) -> list[RunFolder]:
    """Return the run at `root`, or else every run below it."""
    if RunFolder(root).exists():
        return [RunFolder(root)]
    return [run for child in sorted(root.iterdir()) if child.is_dir() for run in find_runs(child)]
