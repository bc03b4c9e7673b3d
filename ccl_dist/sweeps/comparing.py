"""`ccl compare`: methods by seeds, one after another, in this process."""

from ccl_dist import pipeline
from ccl_dist.config import Config, with_overrides
from ccl_dist.config.methods import REFERENCE, UNTRAINED, implies_clusters
from ccl_dist.console import log
from ccl_dist.errors import UserError
from ccl_dist.pipeline.assembly import check_runs
from ccl_dist.runs import RunFolder


def plan_comparison(config: Config, methods: list[str], seeds: int, folds: int | None = None) -> list[Config]:
    """The runs lie side by side, where `ccl train` puts them by default. Each fold's run takes the next seed."""
    root = config.out or config.folder.parent
    if any(map(implies_clusters, methods)):
        config = with_overrides(config, {"data.purpose": "cluster"})
    if folds and config.clusters:
        raise UserError("A clustering is scored on all its rows, so it has no folds. Drop --folds.")
    configs = []
    for number in range(seeds * (folds or 1)):
        seed, split, suffix = config.seed + number, {}, ""
        if folds:
            split, suffix = (
                {"data.fold": number % folds, "data.test_fraction": 1 / folds},
                f"-fold{number % folds}of{folds}",
            )
        for method in dict.fromkeys(methods or [REFERENCE, config.method, UNTRAINED]):
            own = {"method": method, "seed": seed, "out": root / f"{method}-seed{seed}{suffix}", "eval.report": False}
            configs.append(with_overrides(config, own | split))
    return configs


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
