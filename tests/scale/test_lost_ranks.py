"""Two torchrun agents with a rank each, as on two machines, of which one is lost."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from millpond import PathTable
from millpond_core.system.address import Address
from millpond_learner.saving.checkpoint import load_newest_checkpoint
from support import eventually, lines_of

PLUGIN = Path(__file__).with_name("stalling.py")
CONFIG = """
run.steps = 1_000_000_000
env = { id = "Slow", lanes = 4 }
actor = { chunk_length = 16, compile = false }
tables.paths = { kind = "path", max_lag = 1 }
learners.main = { algorithm = "stalling", batch_size = 64, checkpoint_seconds = 3600 }
"""
SECONDS = 30


class Machines:
    """The two agents, which work in `folder`."""

    def __init__(self, folder, server):
        self.folder = folder
        self.run = folder / "run"
        self.server = server
        self.port = Address.parse("127.0.0.1:0").check_free().port
        self.agents = []

    def start(self, node, backend="static", restarts=0):
        command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--rdzv-id=test"]
        command += [f"--rdzv-backend={backend}", f"--rdzv-endpoint=127.0.0.1:{self.port}"]
        command += [f"--node-rank={node}", f"--max-restarts={restarts}", "--local-addr=127.0.0.1"]
        command += [f"--rdzv-conf=is_host={node == 0}"]
        command += ["-m", "millpond", "learner", "config.toml", "--out", self.run]
        command += ["--server", self.server, "--plugin", PLUGIN]
        variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        with (self.folder / "output").open("a") as output:
            options = {"cwd": self.folder, "env": variables, "stdout": output, "stderr": output}
            self.agents.append(subprocess.Popen(command, **options))

    def train(self, **options):
        for node in range(2):
            self.start(node, **options)
        self.wait_for_updates()

    def wait_for_updates(self):
        before = len(lines_of(self.run))
        eventually(lambda: len(lines_of(self.run)) > before + 3)

    def processes_of(self, rank):
        """The rank's process and its agent's."""
        return [int(each) for each in (self.folder / f"rank {rank}").read_text().split()]

    def pause_the_simulator(self):
        (self.folder / "pause").touch()
        time.sleep(2)  # The steps that were on their way are trained on.

    def cause(self, fault):
        (self.folder / fault).touch()
        eventually(lambda: not (self.folder / fault).exists())

    def wait_for_the_end_of(self, rank):
        process = Path(f"/proc/{self.processes_of(rank)[0]}")
        eventually(lambda: not process.exists(), SECONDS)

    def exit_code_of(self, rank):
        """Waits for it. torchrun tells it only in its report."""
        self.wait_for_the_end_of(rank)
        report = rf"exitcode *: (\S+) \(pid: {self.processes_of(rank)[0]}\)"
        return int(eventually(lambda: re.search(report, self.output))[1])

    @property
    def output(self):
        return (self.folder / "output").read_text()

    def assert_saved(self, stopped_by):
        updates = len(lines_of(self.run))
        assert load_newest_checkpoint(self.run)["report"]["latest"]["updates"] == updates > 3
        assert json.loads((self.run / "summary.json").read_text())["stopped_by"] == stopped_by

    def stop(self):
        for agent in self.agents:
            with suppress(FileNotFoundError, ProcessLookupError):
                children = Path(f"/proc/{agent.pid}/task/{agent.pid}/children").read_text()
                agent.kill()
                for child in children.split():
                    os.kill(int(child), signal.SIGKILL)
            agent.wait()


@pytest.fixture
def machines(serve, launch, tmp_path):
    address = serve(PathTable("paths", max_lag=1, device="cpu")).server.address
    (tmp_path / "config.toml").write_text(CONFIG)
    launch("actor", "--server", address, "--plugin", PLUGIN, cwd=tmp_path)
    machines = Machines(tmp_path, address)
    yield machines
    machines.stop()
    print(machines.output)


@pytest.mark.parametrize("victim", [1, 0])
def test_a_machine_that_dies_while_the_other_waits_for_a_batch(victim, machines):
    machines.train()
    machines.pause_the_simulator()
    for process in reversed(machines.processes_of(victim)):
        os.kill(process, signal.SIGKILL)
    assert machines.exit_code_of(1 - victim) == 3
    assert "error: lost another rank" in machines.output
    if victim == 1:
        machines.assert_saved("failure")


def test_a_frozen_rank_is_left_behind_and_then_killed(machines):
    machines.train()
    machines.cause("freeze 1")
    assert machines.exit_code_of(0) == 3
    machines.assert_saved("failure")
    assert machines.exit_code_of(1) == -signal.SIGKILL


@pytest.mark.parametrize("fault", ["freeze 1", "hang 1"])
def test_sigterm_reaches_a_rank_that_waits_for_another(fault, machines):
    machines.train()
    machines.cause(fault)
    time.sleep(1)
    os.kill(machines.processes_of(0)[0], signal.SIGTERM)
    code = machines.exit_code_of(0)
    assert code == {"freeze 1": 3, "hang 1": 130}[fault]
    machines.assert_saved({3: "failure", 130: "interrupt"}[code])


def test_a_slow_simulator_is_no_lost_rank(machines):
    machines.train()
    machines.pause_the_simulator()
    time.sleep(20)
    (machines.folder / "pause").unlink()
    machines.wait_for_updates()
    assert [agent.poll() for agent in machines.agents] == [None, None]


@pytest.mark.parametrize("backend", ["c10d", "static"])
def test_the_ranks_meet_again_after_each_restart(backend, machines):
    machines.train(backend=backend, restarts=3)
    machines.pause_the_simulator()
    saved = lines_of(machines.run)
    os.kill(machines.processes_of(1)[0], signal.SIGKILL)
    machines.wait_for_the_end_of(0)
    (machines.folder / "pause").unlink()
    machines.wait_for_updates()
    assert lines_of(machines.run)[: len(saved)] == saved

    machines.cause("freeze 0")
    machines.wait_for_the_end_of(1)
    machines.wait_for_the_end_of(0)
    eventually(lambda: machines.output.count("training with stalling") == 3)
    machines.wait_for_updates()


@pytest.mark.parametrize("backend", ["c10d", "static"])
def test_a_new_machine_takes_the_place_of_a_dead_one(backend, machines, monkeypatch):
    """Its agent counts restarts from 0, and the one that is left does not."""
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", str(int(backend == "c10d")))
    machines.train(backend=backend, restarts=3)
    victim = int(machines.agents[1].pid in machines.processes_of(1))
    for process in reversed(machines.processes_of(victim)):
        os.kill(process, signal.SIGKILL)
    machines.wait_for_the_end_of(1 - victim)
    machines.start(1, backend)
    eventually(lambda: machines.output.count("training with stalling") == 2)
    machines.wait_for_updates()
