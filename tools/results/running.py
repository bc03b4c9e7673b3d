"""Do the runs that an experiment still lacks, in this process. Several processes may share the work."""

from contextlib import suppress

from filelock import FileLock, Timeout

from ccl_dist import pipeline
from ccl_dist.runs import RunFolder
from tools.results.peer import Peer
from tools.results.plan import Experiment


def run(experiment: Experiment) -> None:
    for number in range(experiment.seeds):
        config = experiment.config(number)
        with suppress(Timeout), FileLock(config.folder.with_suffix(".lock"), blocking=False):
            if not RunFolder(config.folder).is_done(config):
                pipeline.run(config)
            if experiment.has_peer:
                Peer(experiment).run(number)


def is_complete(experiment: Experiment) -> bool:
    configs = [experiment.config(number) for number in range(experiment.seeds)]
    has_peers = not experiment.has_peer or all(Peer(experiment).path(number).exists() for number in range(len(configs)))
    return has_peers and all(RunFolder(config.folder).is_done(config) for config in configs)
