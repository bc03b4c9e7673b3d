"""Running the product: in this process, or in real ones."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest

from ccl_dist.cli import main
from ccl_dist.core.config_files import Request
from ccl_dist.core.errors import UserError, code_of
from ccl_dist.data.sources import load_dataset
from ccl_dist.metrics.leakage import ATTACKERS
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


def linear_attacker_alone():
    """A context for tests that read no other attacker's figures. The others take most of a small run's time."""
    return patch.dict(ATTACKERS, {"linear": ATTACKERS["linear"]}, clear=True)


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
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=600, **options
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


def assert_reported(printed, code, *facts):
    """Check that a message has this code and names all the `facts`, such as a file, a row or a setting.

    `printed` is a list of messages, or a command's output, in which a message runs from its code to the end.
    """
    texts = [printed] if isinstance(printed, str) else [str(message) for message in printed]
    messages = [text.partition(f"[{code}] ")[2] for text in texts if f"[{code}] " in text]
    assert messages, f"no [{code}] in: {texts}"
    assert any(all(fact in message for fact in facts) for message in messages), f"not all of {facts} in: {messages}"


@contextmanager
def refused(code, *facts, kind=UserError):
    """Expect an error that has this code and names all the `facts`."""
    with pytest.raises(kind) as caught:
        yield caught
    assert caught.value.code == code, f"not [{code}]: {caught.value}"
    assert_reported(str(caught.value), code, *facts)


@contextmanager
def warned(code, *facts):
    """Expect a Python warning that has this code and names all the `facts`."""
    with pytest.warns(UserWarning, match=rf"\[{code}\]") as caught:
        yield
    assert_reported([warning.message for warning in caught], code, *facts)


def encoded(preprocessing, table):
    return preprocessing.encode(preprocessing.read(table))
