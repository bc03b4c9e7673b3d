"""sweep.json: the points that a sweep has been asked for, and the SLURM job that each was last given to.

selection.json, beside it, has the sweep's rule for selecting among the points, if it states one.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ccl_dist.errors import UserError, some
from ccl_dist.storage import read_json, write_json

FORMAT = 1
RULE_FILE = "selection.json"


@dataclass
class Ledger:
    folder: Path
    jobs: dict[str, str | None]

    @classmethod
    def read(cls, folder: Path) -> "Ledger":
        path = folder / "sweep.json"
        return cls(folder, read_json(path, FORMAT)["jobs"] if path.exists() else {})

    def write(self) -> None:
        write_json(self.folder / "sweep.json", {"format": FORMAT, "jobs": self.jobs})

    def config_path(self, name: str) -> Path:
        return self.folder / "configs" / f"{name}.yaml"

    def log_path(self, name: str) -> Path:
        """Where the point's output goes: rank 0's under SLURM, else that of the local process."""
        job = self.jobs.get(name)
        return self.folder / "slurm" / f"{job}_0_log.out" if job else self.folder / "local" / f"{name}.log"


def state_rule(folder: Path, rule: str | None) -> None:
    if rule:
        write_json(folder / RULE_FILE, {"format": FORMAT, "rule": rule})
    else:
        (folder / RULE_FILE).unlink(missing_ok=True)


def stated_rule(folders: Iterable[Path]) -> str | None:
    """Of the sweeps at or below these folders."""
    rules = sorted({read_json(path, FORMAT)["rule"] for folder in folders for path in folder.rglob(RULE_FILE)})
    if len(rules) > 1:
        raise UserError(f"These sweeps select by different rules: {some(rules)}. Give one with --select.")
    return rules[0] if rules else None
