"""A real SLURM of two nodes with two fake GPUs each, on loopback, for as long as one command runs.

python tools/local_slurm.py ccl sweep figure3
python tools/local_slurm.py bash

It needs the slurmctld, slurmd, slurm-client and munge packages, but neither root nor systemd.
"""

import getpass
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

NODES = ("node1", "node2")
SEARCH_PATH = f"{os.environ['PATH']}:/usr/sbin"


def is_installed() -> bool:
    return all(shutil.which(program, path=SEARCH_PATH) for program in ("munged", "slurmctld", "slurmd", "sbatch"))


def configuration(home: Path) -> str:
    """Return the text of a slurm.conf that keeps all state in `home`, and uses ports that are free."""
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(1 + len(NODES))]
        controller, *ports = (server.getsockname()[1] for server in sockets)
    nodes = "\n".join(
        f"NodeName={name} NodeHostname=localhost NodeAddr=127.0.0.1 Port={port} CPUs=4 RealMemory=16000 Gres=gpu:2"
        for name, port in zip(NODES, ports, strict=True)
    )
    # The short timers restart a requeued job in seconds, not minutes.
    return f"""
ClusterName=local
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={controller}
SlurmUser={getpass.getuser()}
SlurmdUser={getpass.getuser()}
AuthInfo=socket={home}/munge.sock,cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
StateSaveLocation={home}/state
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/%n.pid
SlurmdSpoolDir={home}/%n
SlurmdParameters=config_overrides
GresTypes=gpu
KillWait=5
SchedulerParameters=sched_interval=1,batch_sched_delay=0
{nodes}
PartitionName=debug Nodes=ALL Default=YES
"""


def wait_for(condition: Callable[[], object], what: str, seconds: float = 60) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds:g} s for {what}")
        time.sleep(0.2)


@contextmanager
def local_slurm() -> Iterator[dict[str, str]]:
    """Yield the environment variables under which SLURM's commands reach this cluster."""
    with tempfile.TemporaryDirectory(prefix="slurm-") as name, ExitStack() as daemons:
        home = Path(name)
        home.chmod(0o755)  # munged insists that its socket can be reached
        for folder in ("state", *NODES):
            (home / folder).mkdir()
        for number, device in enumerate(("/dev/null", "/dev/zero")):
            (home / f"gpu{number}").symlink_to(device)
        (home / "gres.conf").write_text(f"Name=gpu File={home}/gpu[0-1]\n")
        (home / "slurm.conf").write_text(configuration(home))
        variables = {"SLURM_CONF": str(home / "slurm.conf"), "GLOO_SOCKET_IFNAME": "lo"}
        env = os.environ | variables | {"PATH": SEARCH_PATH}
        log = daemons.enter_context((home / "daemons.log").open("w"))

        def ask(*command: str) -> str:
            return subprocess.run(command, env=env, capture_output=True, text=True).stdout

        def start(*command: str) -> None:
            daemon = daemons.enter_context(subprocess.Popen(command, env=env, cwd=home, stdout=log, stderr=log))
            daemons.callback(daemon.terminate)

        try:
            ask("mungekey", "--create", f"--keyfile={home}/key")
            files = (f"--{kind}-file={home}/{kind}" for kind in ("key", "pid", "seed"))
            start("munged", "--foreground", f"--socket={home}/munge.sock", *files)
            wait_for((home / "munge.sock").exists, "munged")
            start("slurmctld", "-D")
            for node in NODES:
                start("slurmd", "-D", "-N", node)
            wait_for(lambda: ask("sinfo", "-h", "-N", "-o", "%T").split() == ["idle"] * len(NODES), "the nodes")
        except TimeoutError as error:
            raise RuntimeError(f"SLURM did not start:\n{(home / 'daemons.log').read_text()}") from error
        try:
            yield variables
        finally:
            ask("scancel", "--partition=debug")
            wait_for(lambda: not ask("squeue", "-h"), "the jobs to end")


if __name__ == "__main__":
    with local_slurm() as variables:
        sys.exit(subprocess.run(sys.argv[1:] or ["bash"], env=os.environ | variables).returncode)
