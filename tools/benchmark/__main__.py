"""Run each case beside its peer, and print a table with the spread, the hardware and the versions.

python -m tools.benchmark [CASE ...] [--rounds 5] [--images FOLDER]
"""

import argparse
from importlib import import_module
from pathlib import Path

from ccl_dist.console import text_table
from ccl_dist.machine import PACKAGES, cpu_name, usable_cores, versions

CASES = ("loading", "audit", "tables")

parser = argparse.ArgumentParser(prog="python -m tools.benchmark", description=__doc__)
parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; default: all")
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--images", type=Path, help="a folder or archive of JPEG files; default: synthetic ones")
arguments = parser.parse_args()
if unknown := set(arguments.cases) - set(CASES):
    parser.error(f"unknown case {unknown.pop()!r}")

software = ", ".join(f"{name} {version}" for name, version in versions((*PACKAGES, "fairlearn")).items())
print(f"{usable_cores()} cores of {cpu_name()}; {software}")
for case in arguments.cases or CASES:
    module = import_module(f"tools.benchmark.{case}")
    print(f"\n{module.__doc__}\n{text_table(*module.run(arguments))}", flush=True)
