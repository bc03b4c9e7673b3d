"""Do the runs that an experiment still lacks. Several processes may share the work."""

from ccl_dist.core.config_files import parse_overrides
from ccl_dist.core.run_folder import RunFolder
from ccl_dist.runs.grid import Slurm, Sweep
from ccl_dist.runs.reprobing import probe_again
from ccl_dist.runs.sweep import run_locally
from tools.results.peer import Peer
from tools.results.plan import Experiment


def run(experiment: Experiment) -> None:
    configs = [experiment.config(number) for number in range(experiment.seeds)]
    if not all(RunFolder(config.folder).is_done(config) for config in configs):
        run_locally(Sweep(configs[0].folder.parent, Slurm(), {config.folder.name: config for config in configs}))
    for config, answer in zip(configs, experiment.folders(), strict=True):
        if experiment.again and not answer.is_finished():
            probe_again(config.folder, parse_overrides([*experiment.again, f"out={answer.path}"]))
    if experiment.has_peer:
        for number in range(experiment.seeds):
            Peer(experiment).run(number)


def is_complete(experiment: Experiment) -> bool:
    configs = [experiment.config(number) for number in range(experiment.seeds)]
    has_peers = not experiment.has_peer or all(Peer(experiment).path(number).exists() for number in range(len(configs)))
    return has_peers and all(RunFolder(config.folder).is_done(config) for config in configs)
