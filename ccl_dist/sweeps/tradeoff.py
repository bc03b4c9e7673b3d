"""`ccl tradeoff`: the runs that show what hiding the attribute costs."""

from pathlib import Path
from typing import Any

from ccl_dist.config import Config, with_overrides
from ccl_dist.errors import UserError
from ccl_dist.runs import RunFolder
from ccl_dist.sweeps.comparing import run_each

DIALLED = ("hide", "adversarial")


def run_tradeoff(config: Config, strengths: list[str], seeds: int) -> tuple[Path, list[RunFolder]]:
    """The folder that holds the runs, and the runs: the inputs, LEACE on them, and each method at each strength."""
    if not config.data.label or config.clusters:
        raise UserError("A trade-off needs a task to score. Set data.label, and a method other than cluster.")
    root = config.out or config.folder.parent / "tradeoff"
    points: dict[str, dict[str, Any]] = {"inputs": {"method": "raw"}, "leace": {"method": "raw", "eval.erase": True}}
    for method in DIALLED:
        for given in strengths:
            strength = with_overrides(config, {"hide.strength": given}).hide.strength
            points[f"{method}-{strength:g}"] = {"method": method, "hide.strength": strength}
    common = {"eval.erase": False, "eval.leakage": True, "eval.report": False}
    configs = [
        with_overrides(config, common | point | {"seed": seed, "out": root / f"{name}-seed{seed}"})
        for seed in range(config.seed, config.seed + seeds)
        for name, point in points.items()
    ]
    return root, run_each(configs)
