"""Run each case beside its peer, and print Markdown tables with the spread, the hardware and the versions.

python -m tools.benchmark [CASE ...] [--device cuda] [--rounds 5] [--images FOLDER] [--out FILE]
"""

import argparse
import os
import tempfile
from importlib import import_module
from pathlib import Path

import torch

from ccl_dist.core.console import TextTable
from ccl_dist.core.machine import PACKAGES, cpu_name, usable_cores, versions
from ccl_dist.runs.ranks import keep_freed_memory
from tools.benchmark.timing import Bench

CASES = {
    "cpu": [
        "loss",
        "memory",
        "activations",
        "loading",
        "views",
        "step",
        "adapt",
        "epoch",
        "accuracy",
        "ranks",
        "world",
        "adult",
        "packing",
        "workers",
        "scale",
        "audit",
        "tables",
        "reading",
        "serving",
        "latency",
    ],
    "cuda": ["loss", "memory", "activations", "views", "step", "adapt", "paper", "compiled", "world"],
}
KNOWN = list(dict.fromkeys(CASES["cpu"] + CASES["cuda"]))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.benchmark", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(KNOWN)}; default: the device's")
    parser.add_argument("--device", choices=CASES, default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--images", type=Path, help="a folder or archive of JPEG files; default: synthetic ones")
    parser.add_argument("--out", type=Path, default=Path(os.devnull), help="a file to write the tables to as well")
    parser.add_argument("--smoke", action="store_true", help="tiny sizes, to see that every case runs")
    arguments = parser.parse_args()
    unknown = set(arguments.cases) - set(KNOWN)
    if unknown:
        parser.error(f"unknown case {unknown.pop()!r}")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU")

    os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"  # or importing it calls home
    keep_freed_memory()  # for the peers too
    gpu = f"{torch.cuda.get_device_name()} and " if arguments.device == "cuda" else ""
    installed = versions((*PACKAGES, "lightly", "kornia", "fairlearn"))
    software = ", ".join(f"{package} {version}" for package, version in installed.items())
    with tempfile.TemporaryDirectory() as scratch, arguments.out.open("w") as file:

        def say(text: str) -> None:
            print(text, end="\n\n", flush=True)
            print(text, end="\n\n", file=file, flush=True)

        say(f"{gpu}{usable_cores()} cores of {cpu_name()}; {software}")
        say(f"Cells are the median of {arguments.rounds} rounds, and their range.")
        bench = Bench(arguments.device, arguments.rounds, arguments.images, Path(scratch), arguments.smoke)
        for case in arguments.cases or CASES[arguments.device]:
            module = import_module(f"tools.benchmark.{case}")
            header, rows = module.run(bench)
            say(TextTable(f"{case}: {module.__doc__}", header, rows).markdown())


if __name__ == "__main__":
    main()
