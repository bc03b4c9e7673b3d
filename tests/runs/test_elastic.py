"""launch/elastic.sh on two nodes, each in a network namespace of its own and with a cache of its own."""

import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from tests.helpers import ROOT, execute, read, train
from tools.local_slurm import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.namespaces]

HELD_ENCODER = """
import pathlib, time, torch

class Encoder(torch.nn.Sequential):
    '''While the file `hold` exists, it trains so slowly that the run does not end.'''

    def __init__(self, input_shape):
        super().__init__(torch.nn.Conv2d(3, 4, 5, 4, bias=False), torch.nn.BatchNorm2d(4), torch.nn.Flatten())

    def forward(self, x):
        time.sleep(0.5 * (self.training and pathlib.Path("hold").exists()))
        return super().forward(x)
"""


class Node:
    def __init__(self, number):
        self.number, self.address, self.job = number, f"192.0.2.{number}", None
        self.holder = psutil.Popen(["unshare", "--net", "sleep", "3000"])
        wait_for(lambda: self.holder.name() == "sleep", "the namespace")
        self.inside = ["nsenter", f"--net=/proc/{self.holder.pid}/ns/net"]

    def ip(self, arguments):
        execute(*self.inside, "ip", *arguments.split())

    def start(self, *arguments):
        patience = "last_call_timeout=1,keep_alive_interval=1,read_timeout=30"
        environment = {
            "HEAD": "192.0.2.1",
            "RANKS_PER_NODE": "1",
            "PET_LOCAL_ADDR": self.address,
            "PET_RDZV_CONF": f"is_host={self.number == 1},{patience}",
            "GLOO_SOCKET_IFNAME": "wire",
            "CCL_CACHE": str(Path(f"cache{self.number}").absolute()),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        }
        with Path(f"node{self.number}.txt").open("a") as output:
            command = [*self.inside, ROOT / "launch" / "elastic.sh", *arguments]
            self.job = psutil.Popen(command, env=os.environ | environment, stdout=output, stderr=subprocess.STDOUT)

    def kill(self):
        with suppress(psutil.NoSuchProcess):
            for process in [self.job, *self.job.children(recursive=True)] if self.job else []:
                process.kill()


@pytest.fixture
def nodes():
    head, other = Node(1), Node(2)
    try:
        head.ip(f"link add name wire type veth peer name wire netns {other.holder.pid}")
        for node in (head, other):
            for arguments in ("link set lo up", f"address add {node.address}/24 dev wire", "link set wire up"):
                node.ip(arguments)
        yield head, other
    finally:
        for node in (head, other):
            node.kill()
            node.holder.kill()
            print(Path(f"node{node.number}.txt").read_text() if node.job else "")


def worlds():
    """The number of ranks of each attempt that has saved a step."""
    log = Path("run/log.txt")
    return [int(ranks) for ranks in re.findall(r" on (\d) rank\(s\)", log.read_text() if log.exists() else "")]


def wait_for_steps_on(expected):
    def saved():
        return max((path.name for path in Path("run").glob("checkpoints/step-*")), default="")

    wait_for(lambda: worlds() == expected, f"attempts on {expected} ranks", 150)
    before = saved()
    wait_for(lambda: saved() > before, "another checkpoint", 60)


def test_a_run_goes_on_as_a_node_joins_dies_comes_back_and_is_cut_off(nodes, image_run):
    Path("mine.py").write_text(HELD_ENCODER)
    Path("hold").touch()
    arguments = [
        *image_run,
        "model.encoder=mine.py:Encoder",
        "train.epochs=60",
        "train.optimizer=sgd",
        "train.lr=0.001",
    ]
    elastic = [*arguments, "out=run", "train.checkpoint_every=2", "train.timeout=20"]
    head, other = nodes

    head.start(*elastic)
    wait_for_steps_on([1])
    other.start(*elastic)
    wait_for_steps_on([1, 2])
    other.kill()
    wait_for_steps_on([1, 2, 1])
    other.start(*elastic)
    wait_for_steps_on([1, 2, 1, 2])
    other.ip("link set wire down")
    wait_for_steps_on([1, 2, 1, 2, 1])
    Path("hold").unlink()

    assert head.job.wait(120) == 0
    assert read("run")["steps"] == 240
    assert all(list(Path(f"cache{number}").glob("shards/pixels*/*.seal")) for number in (1, 2))
    undisturbed = train(*arguments, "out=undisturbed")
    found, expected = (load_file(f"{run}/encoder.safetensors") for run in ("run", undisturbed))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
