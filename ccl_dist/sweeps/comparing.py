"""`ccl compare`: methods by seeds, one after another, in this process."""

from pathlib import Path

from ccl_dist import pipeline
from ccl_dist.config import Config, with_overrides
from ccl_dist.config.methods import REFERENCE, UNTRAINED, implies_clusters
from ccl_dist.console import log
from ccl_dist.pipeline.assembly import check_runs
from ccl_dist.runs import RunFolder


def run_comparison(config: Config, methods: list[str], seeds: int) -> tuple[Path, list[RunFolder]]:
    """The folder that holds the runs, and the runs. They lie where `ccl train` puts them by default."""
    root = config.out or config.folder.parent
    if any(map(implies_clusters, methods)):
        config = with_overrides(config, {"data.purpose": "cluster"})
    configs = [
        with_overrides(
            config, {"method": method, "seed": seed, "out": root / f"{method}-seed{seed}", "eval.report": False}
        )
        for seed in range(config.seed, config.seed + seeds)
        for method in dict.fromkeys(methods or [REFERENCE, config.method, UNTRAINED])
    ]
    check_runs(configs)
    for number, each in enumerate(configs, start=1):
        folder = RunFolder(each.folder)
        done = folder.is_done(each)
        log.info("[%d/%d] %s%s", number, len(configs), each.folder.name, " is finished; reusing it" * done)
        if not done:
            pipeline.run(each)
    return root, [RunFolder(each.folder) for each in configs]
