"""Do the runs that a study still lacks, in this process. Several processes may share the work."""

from contextlib import suppress

from filelock import FileLock, Timeout

from ccl_dist import pipeline
from ccl_dist.config import parse_overrides
from ccl_dist.pipeline.probing import probe_again
from ccl_dist.runs import RunFolder
from tools.results.peer import Peer
from tools.results.plan import CLUSTERED, PROBED, TABLES, Experiment
from tools.results.targets import AGAINST_THE_PEER, FRONTIER


def run_study(study: str) -> None:
    for experiment in (PROBED | CLUSTERED)[study]:
        for seed in range(experiment.seeds):
            run(experiment, seed)
    for peer, seed in _peers(study):
        peer.run(seed)


def is_complete(study: str) -> bool:
    configs = (each.config(seed) for each in (PROBED | CLUSTERED)[study] for seed in range(each.seeds))
    is_trained = all(RunFolder(config.folder).is_done(config) for config in configs)
    return is_trained and all(peer.path(seed).exists() for peer, seed in _peers(study))


def run(experiment: Experiment, seed: int) -> None:
    config = experiment.config(seed)
    with suppress(Timeout), FileLock(config.folder.with_suffix(".lock"), blocking=False):
        if not RunFolder(config.folder).is_done(config):
            _train_or_probe(experiment, seed)


def _train_or_probe(experiment: Experiment, seed: int) -> None:
    config = experiment.config(seed)
    if experiment.trained_by == experiment:
        pipeline.run(config)
    elif (source := experiment.trained_by.folders()[seed]).is_finished():
        questions = parse_overrides(change for change in experiment.changes if change.startswith("eval."))
        probe_again(source.path, questions | {"out": config.folder})


def _peers(study: str) -> list[tuple[Peer, int]]:
    raws = [each for each in PROBED[study] if each.method == "raw"] if study in TABLES else []
    peers = [Peer(raw) for raw in raws] + [Peer(raws[0], scale) for scale in FRONTIER if study in AGAINST_THE_PEER]
    return [(peer, seed) for peer in peers for seed in range(peer.raw.seeds)]
