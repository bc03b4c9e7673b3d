"""Running the product: in this process, or in real ones."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from ccl_dist.cli import main
from ccl_dist.core.config_files import Request
from ccl_dist.core.errors import code_of
from ccl_dist.data.sources import load_dataset
from ccl_dist.runs.preparation import components_of
from ccl_dist.runs.run import run as run_config
from ccl_dist.training.runtime import local_runtime
from ccl_dist.training.startup import start

ROOT = Path(__file__).parents[1]
TRAIN = str(ROOT / "ccl_dist" / "train.py")
CCL = [sys.executable, "-m", "ccl_dist"]
ACCELERATE = [sys.executable, "-m", "accelerate.commands.launch"]


def released(name):
    """The archive of what a release stored, such as `format2`."""
    return ROOT / "tests" / "released" / f"{name}.tar.xz"


def config(*arguments):
    """Tests share their arguments between methods, so unused keys are let through."""
    return Request.of(arguments[0], arguments[1:]).config


def dataset(*arguments):
    return load_dataset(config(*arguments).data)


def train(*arguments):
    return run_config(config(*arguments)).path


@contextmanager
def trainer_of(*arguments):
    settings = config(*arguments)
    with local_runtime(settings.train) as runtime:
        components = components_of(settings)
        yield components.trainer(start(components, runtime.device)[0], runtime)


def ccl(*arguments):
    """Run a command in this process, and return its exit status."""
    try:
        main([str(argument) for argument in arguments])
    except SystemExit as end:
        return end.code


def launcher(ranks):
    return [*ACCELERATE, "--config_file", str(ROOT / "launch" / "cpu.yaml"), "--num_processes", str(ranks)]


def execute(*command, status=0, **options):
    """Run a real process, and return all that it printed."""
    done = subprocess.run(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=280, **options
    )
    assert done.returncode == status, done.stdout
    return done.stdout


def read(run, name="metrics.json"):
    return json.loads(Path(run, name).read_text())


def weights(run):
    return Path(run, "encoder.safetensors").read_bytes()


def curve(run, tag="train/loss"):
    """(step, value) pairs as they stand in the event files, with no reader's purging."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    events = (
        e for path in sorted(Path(run, "tensorboard").glob("events.*")) for e in LegacyEventFileLoader(str(path)).Load()
    )
    return sorted((e.step, v.simple_value) for e in events for v in e.summary.value if v.tag == tag)


def codes(warnings):
    return {code_of(str(line)) for line in warnings}


def encoded(preprocessing, table):
    return preprocessing.encode(preprocessing.read(table))
