"""`ccl compare`: methods by seeds, one after another, in this process."""

from ccl_dist import pipeline
from ccl_dist.config import Config, with_overrides
from ccl_dist.config.methods import REFERENCE, UNTRAINED, implies_clusters
from ccl_dist.console import log
from ccl_dist.pipeline.assembly import check_runs
from ccl_dist.runs import RunFolder


def plan_comparison(config: Config, methods: list[str], seeds: int) -> list[Config]:
    """The runs lie side by side, where `ccl train` puts them by default."""
    root = config.out or config.folder.parent
    if any(map(implies_clusters, methods)):
        config = with_overrides(config, {"data.purpose": "cluster"})
    return [
        with_overrides(
            config, {"method": method, "seed": seed, "out": root / f"{method}-seed{seed}", "eval.report": False}
        )
        for seed in range(config.seed, config.seed + seeds)
        for method in dict.fromkeys(methods or [REFERENCE, config.method, UNTRAINED])
    ]


def run_each(configs: list[Config]) -> list[RunFolder]:
    """Check all runs, and then do those that are not finished."""
    check_runs(configs)
    for number, each in enumerate(configs, start=1):
        folder = RunFolder(each.folder)
        done = folder.is_done(each)
        log.info("[%d/%d] %s%s", number, len(configs), each.folder.name, " is finished; reusing it" * done)
        if not done:
            pipeline.run(each)
    return [RunFolder(each.folder) for each in configs]
