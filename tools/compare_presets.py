"""Reproduce the comparisons of docs/results.md: python tools/compare_presets.py [PRESET ...]"""

import sys

from ccl_dist.cli import app
from ccl_dist.console import exit_on_error, show_log

COMPARISONS = {
    "demo": ("simclr,ccl", 1),
    "adult": ("simclr,ccl,random,raw", 3),
    "utkface-small": ("simclr,ccl,random", 1),
    "celeba-small": ("ccl,random", 1),
}

show_log()
with exit_on_error():
    for preset in sys.argv[1:] or COMPARISONS:
        methods, seeds = COMPARISONS[preset]
        app(["compare", preset, "--methods", methods, "--seeds", str(seeds)], standalone_mode=False)
