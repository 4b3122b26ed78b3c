"""Learners of several ranks, as real processes."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import millpond
from fixed_batches import CASES, UPDATES, on_ranks
from millpond import PathTable
from millpond_core.system.address import Address
from support import ROOT, eventually, lines_of, run_command

ALGORITHMS = ROOT / "tests/plugins/own_algorithms.py"


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """What one rank ends with, and then what each of two does."""
    folder = tmp_path_factory.mktemp("ranks")
    runs = [on_ranks(count, folder, "cpu", ["false"], CASES) for count in (1, 2)]
    return [each for results in runs for each in results()]


@pytest.mark.xdist_group("fixed batches")
@pytest.mark.parametrize("case", CASES)
def test_two_ranks_end_with_the_weights_and_the_normalisers_of_one(case, results):
    alone, first, second = (each[case, "false"] for each in results)
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    torch.testing.assert_close(first["weights"], alone["weights"], rtol=1e-4, atol=2e-5)
    assert alone["steps"] == first["steps"] == second["steps"]
    assert len({each["metrics"][-1]["learning_rate"] for each in (alone, first, second)}) == 1
    if case == "a gradient that is not finite":
        assert (first["moved"], first["steps"]) == (0, [[4 * UPDATES] * 2])
    else:
        assert first["moved"] > 1e-3
    if case == "ppo with a KL stop":
        assert first["steps"][0][1] < UPDATES * 4 * 4


def pid_of(name, parent):
    """The process of that name among the descendants of `parent`."""
    for child in Path(f"/proc/{parent}/task/{parent}/children").read_text().split():
        if Path(f"/proc/{child}/comm").read_text().strip() == name:
            return int(child)
        if found := pid_of(name, child):
            return found


@pytest.mark.parametrize("victim", ["learner-rank-1", "learner"])
def test_a_run_survives_a_killed_rank_and_resumes_on_one(victim, launch, tmp_path):
    command = "train", "cartpole", "--set=learners.main.checkpoint_seconds=0.5", "--out", tmp_path
    run = launch(*command, "--ranks=2", "--steps=200000")
    eventually(lambda: len(lines_of(tmp_path)) > 25)
    os.kill(pid_of(victim, run.pid), signal.SIGKILL)
    output = run.communicate()[0]
    assert (run.returncode, "started again with the other ranks" in output) == (0, True), output
    assert "resuming after" in (tmp_path / "logs/learner.log").read_text()
    lines = lines_of(tmp_path)
    assert [line["env_steps"] for line in lines] == [2048 * (n + 1) for n in range(len(lines))]
    # What was trained on twice would have been served more often than it was stored.
    assert all(line["env_steps"] <= line["inserted_steps"] for line in lines)
    code, output = run_command(*command, "--steps=220000")
    assert (code, lines_of(tmp_path)[: len(lines)]) == (0, lines), output
    assert lines_of(tmp_path)[-1]["mean_return"] > 100


@pytest.mark.parametrize(
    "preset",
    [
        "cartpole-dqn",
        "cartpole-impala",
        "cartpole-memory-dqn",
        "cartpole-reinforce",
        "pendulum-sac",
    ],
)
def test_each_algorithm_runs_on_two_ranks(preset, tmp_path):
    steps = 2000 if preset == "pendulum-sac" else 8000
    summary = millpond.train(preset, ranks=2, steps=steps, out=tmp_path, progress=False)
    assert (summary["env_steps"] >= steps, summary["skipped_updates"]) == (True, 0)
    assert "training as rank 1 of 2" in (tmp_path / "logs/learner-rank-1.log").read_text()


def test_a_plugins_algorithm_must_average_its_gradients(tmp_path):
    def train(name):
        config = {"env": {"id": "CartPole-v1"}, "learners": {"main": {"algorithm": name}}}
        options = {"out": tmp_path / name, "plugins": [ALGORITHMS], "progress": False}
        return millpond.train(config, ranks=2, steps=8192, **options)

    assert train("careful")["updates"] == 4
    with pytest.raises(millpond.ConfigError, match=r"must call self.average_gradients\(\)"):
        train("forgetful")
    assert not (tmp_path / "forgetful/policy.safetensors").exists()


def test_a_batch_that_the_ranks_cannot_share_is_refused(tmp_path):
    with pytest.raises(millpond.ConfigError, match="batch_size to a multiple of 3"):
        millpond.train("cartpole", ranks=3, out=tmp_path, progress=False)


def test_torchrun_starts_the_ranks_of_one_learner(serve, launch, tmp_path):
    client = serve(PathTable("paths", max_lag=1, device="cpu"))
    joining = "--server", client.server.address
    launch("actor", *joining)
    port = Address.parse("127.0.0.1:0").check_free().port
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    learner = [
        "-m",
        "millpond",
        "learner",
        "cartpole",
        "--steps=20480",
        "--out",
        tmp_path,
        *joining,
    ]
    ran = subprocess.run([*torchrun, *learner], capture_output=True, text=True)
    assert (ran.returncode, len(lines_of(tmp_path))) == (0, 10), ran.stderr
    assert client.status()["tables"]["paths"]["sampled_steps"] == 20480
