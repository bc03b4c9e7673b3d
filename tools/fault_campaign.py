"""SIGKILL real runs in every phase, run the same command again, and demand the unbroken run's exact results.

python -m tools.fault_campaign [--rounds 10] [--loader auto]

A round starts from an empty cache, on one rank or (every third) on two, and is killed once in each phase. The
victim is a rank, the launcher, or all of them.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from tools.synthetic import image_folder

ROOT = Path(__file__).parents[1]
PHASES = ("packing", "at random", "saving", "training", "evaluation")
RESULTS = ("encoder.safetensors", "probes.safetensors", "predictions.csv", "metrics.json")
SETTINGS = """data.sensitive=site data.label=bright data.image_size=16 model.width=8 model.depth=2 train.epochs=4
train.batch_size=32 train.checkpoint_every=4 train.log_every=1 train.threads=1 eval.report=false""".split()


class Attempts:
    """One run's command, which can be started any number of times."""

    def __init__(self, home: Path, sheet: Path, ranks: int, loader: str) -> None:
        home.mkdir()
        self.run = home / "run"
        self.cache = home / "cache"
        self.log = home / "output.txt"
        launcher = ["-m", "accelerate.commands.launch", "--config_file", f"{ROOT}/launch/cpu.yaml"] if ranks > 1 else []
        places = [f"data.path={sheet.parent}", f"data.sheet={sheet}", f"data.cache_dir={self.cache}", f"out={self.run}"]
        script = [f"{ROOT}/ccl_dist/train.py", "images", f"data.loader={loader}"]
        self.command = [sys.executable, *launcher, *script, *places, *SETTINGS]

    def start(self) -> psutil.Popen:
        with self.log.open("w") as output:
            return psutil.Popen(self.command, stdout=output, stderr=subprocess.STDOUT)

    def finish(self) -> dict[str, bytes]:
        """Let the run go to its end, and return the bytes of its results."""
        if self.start().wait(300):
            raise RuntimeError(f"the run failed:\n{self.log.read_text()}")
        litter = [*self.run.rglob("*.partial"), *self.cache.glob("plans/**/*.partial")]
        if litter:
            raise RuntimeError(f"left behind: {litter}")
        return {name: (self.run / name).read_bytes() for name in RESULTS}

    def kill_in(self, phase: str, rng: random.Random) -> bool:
        """Start the run and kill it. Returns False if it ended before the moment came."""
        old = set(self.run.glob("checkpoints/*"))
        began = time.monotonic()
        moment = rng.uniform(0, 8)

        def new_checkpoints(pattern: str) -> bool:
            return bool(set(self.run.glob(f"checkpoints/{pattern}")) - old)

        reached: dict[str, Callable[[], bool]] = {
            "packing": lambda: any(self.cache.glob("plans/**/*.partial")),
            "at random": lambda: time.monotonic() - began > moment,
            "saving": lambda: new_checkpoints("*.partial"),
            "training": lambda: new_checkpoints("*.safetensors"),
            "evaluation": lambda: "evaluating" in self.log.read_text(),
        }
        job = self.start()
        while job.poll() is None and not reached[phase]():
            time.sleep(0.001 if phase == "saving" and self.run.exists() else 0.02)
        with suppress(psutil.NoSuchProcess):
            family = [job, *job.children(recursive=True)]
            time.sleep(rng.uniform(0, {"training": 0.15, "evaluation": 0.3}.get(phase, 0)))
            if job.poll() is not None:
                return False
            ranks = [child for child in family[1:] if self.command[-1] in child.cmdline()]
            one_rank = rng.choice(ranks or [job])
            for victim in rng.choice([family, [job], [one_rank]]):
                victim.kill()
            wait_until_gone(family)
        return job.wait(60) != 0


def wait_until_gone(processes: Sequence[psutil.Process], seconds: float = 45) -> None:
    """Wait for the processes to end. Any that are left after so many `seconds` are killed, and count as a fault."""

    def is_alive(process: psutil.Process) -> bool:
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    deadline = time.monotonic() + seconds
    while True:
        alive = [process for process in processes if is_alive(process)]
        if not alive:
            return
        if time.monotonic() > deadline:
            for orphan in alive:
                orphan.kill()
            raise RuntimeError(f"orphans outlived the job: {alive}")
        time.sleep(0.1)


def campaign(home: Path, rounds: Sequence[tuple[int, Sequence[str]]], loader: str, seed: int = 0) -> Counter[str]:
    """Run the rounds, each a number of ranks and the phases to kill in. Return the kills, and raise on any fault."""
    sheet = image_folder(home / "images", 800, size=64)
    rng = random.Random(seed)
    kills = Counter[str]()
    unbroken = {ranks: Attempts(home / f"unbroken{ranks}", sheet, ranks, loader).finish() for ranks in dict(rounds)}
    for number, (ranks, phases) in enumerate(rounds):
        attempts = Attempts(home / f"round{number}", sheet, ranks, loader)
        kills.update(phase for phase in phases if attempts.kill_in(phase, rng))
        differing = [name for name, content in attempts.finish().items() if content != unbroken[ranks][name]]
        if differing:
            raise RuntimeError(f"round {number} on {ranks} rank(s) differs in {differing}")
        print(f"round {number + 1} on {ranks} rank(s): bit-identical; {kills.total()} kills so far", flush=True)
    return kills


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--loader", default="auto")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        plan = [(2 if number % 3 == 1 else 1, PHASES) for number in range(arguments.rounds)]
        print(dict(campaign(Path(scratch), plan, arguments.loader, arguments.seed)))
