"""Run the CUDA tests and the GPU benchmark, and write one file that can be sent to the maintainers.

python -m tools.gpu_report [--out gpu-report.md] [--rehearse]

It needs no network, dataset or FFCV. Each part is a process of its own with a time limit, so a failure or a hang
costs only that part. The file is rewritten after each.
"""

import argparse
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

import psutil

ROOT = Path(__file__).parents[1]
SECONDS = 520  # for all parts together
KEPT_LINES = 150  # from the end of each part's output


@dataclass(frozen=True)
class Part:
    """One section of the report, which is one process."""

    title: str
    arguments: list[str]
    """The arguments of the Python interpreter."""
    seconds: float
    """The time limit."""


def parts(rehearse: bool, scratch: Path) -> list[Part]:
    """Return the report's parts. A rehearsal takes the same steps on the CPU, at tiny sizes."""
    # Without a folder of its own, pytest ends by deleting what earlier test runs have left, which can take minutes.
    pytest = [*"-m pytest -q -rfEs --tb=short -p no:cacheprovider".split(), f"--basetemp={scratch}"]
    tests = "tests/nn/test_alignment.py -k cpu" if rehearse else "-m cuda -n 8 --dist loadgroup"
    benchmark = "-m tools.benchmark " + ("--rounds 1 --smoke" if rehearse else "--rounds 3 --device cuda")
    planned = [
        Part("The machine", "-m torch.utils.collect_env".split(), 30),
        Part("The paper's setting", f"{benchmark} paper".split(), 90),
        Part("Tests", [*pytest, *tests.split()], 170),
        Part("The paper's setting, compiled", f"{benchmark} compiled".split(), 200),
        Part("The loss and the views", f"{benchmark} loss views".split(), 60),
    ]
    # These limits share out a GPU's time. They would make a rehearsal fail whenever the CPU is busy.
    return [replace(part, seconds=SECONDS) for part in planned] if rehearse else planned


def run(part: Part, seconds: float) -> tuple[str, str]:
    """Run a part for at most so many `seconds`. Return how it ended, and the last lines that it printed."""
    with TemporaryFile() as printed:
        process = psutil.Popen([sys.executable, "-u", *part.arguments], cwd=ROOT, stdout=printed, stderr=printed)
        try:
            status = process.wait(max(0, seconds))
            ending = f"failed with status {status}" if status else "passed"
        except (psutil.TimeoutExpired, subprocess.TimeoutExpired):
            for member in [*process.children(recursive=True), process]:  # or they would keep the GPU busy
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            ending = "ran out of time"
        printed.seek(0)
        lines = printed.read().decode(errors="replace").strip().splitlines()
    return ending, "\n".join(lines[-KEPT_LINES:])


def write_report(planned: list[Part], out: Path, seconds: float = SECONDS) -> bool:
    """Run the parts, rewriting `out` after each, and return whether every part passed."""
    deadline = time.monotonic() + seconds
    sections = ["# ccl-dist on this machine"]
    endings = set()
    for part in planned:
        started = time.monotonic()
        ending, printed = run(part, min(part.seconds, deadline - started))
        heading = f"{part.title}: {ending}, after {time.monotonic() - started:.0f} s"
        print(heading, flush=True)
        endings.add(ending)
        sections += [f"## {heading}", f"````\n{printed}\n````"]
        out.write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    return endings == {"passed"}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.gpu_report", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, at tiny sizes")
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        passed = write_report(parts(arguments.rehearse, Path(scratch)), arguments.out)
    print(f"Wrote {arguments.out}. It names this machine's hardware, software and paths, and nothing else of yours.")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
