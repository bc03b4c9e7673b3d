"""sweep.json: the points that a sweep has been asked for, and the SLURM job that each was last given to."""

from dataclasses import dataclass
from pathlib import Path

from ccl_dist.storage import read_json, write_json

FORMAT = 1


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
