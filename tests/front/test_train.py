"""Whole runs, as real processes."""

import json
import os
import pty
import signal
import subprocess
import sys
import tomllib
from contextlib import suppress
from pathlib import Path

import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import millpond
from support import ENDLESS, PLUGIN, ROOT, eventually, run_command


def processes_naming(text):
    """Those whose command line or variables hold `text`, this one aside."""
    found = {}
    for entry in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            command = (entry / "cmdline").read_text(errors="replace")
            if text in command + (entry / "environ").read_text(errors="replace"):
                found[int(entry.name)] = command.replace("\0", " ")
    found.pop(os.getpid(), None)
    return found


@pytest.fixture
def marked(tmp_path):
    """Variables that mark every process of a run. None of them may outlive the test's body."""
    yield {"TEST_RUN_MARK": str(tmp_path)}
    assert processes_naming(f"TEST_RUN_MARK={tmp_path}") == {}


def test_cartpole_reaches_475_and_its_folder_can_be_evaluated(tmp_path, marked):
    code, output = run_command(
        "train", "cartpole", "--until-return", 475, "--out", tmp_path, variables=marked
    )
    assert code == 0, output
    assert "\x1b" not in output
    assert all(word in output for word in ("steps/s", "return", "fill", "lag", "Reached"))
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["mean_return"] >= 475
    assert summary["env_steps"] <= 500_000
    assert summary["dropped_steps"]["stale"] == 0
    assert summary["steps_per_second"] > summary["env_steps"] / summary["wall_seconds"]
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines()
    assert json.loads(lines[-1])["env_steps"] == summary["env_steps"] == 2048 * len(lines)
    assert tomllib.loads((tmp_path / "config.toml").read_text())["run"]["until_return"] == 475
    assert (22, 103, 168) in Image.open(tmp_path / "learning-curve.png").convert(
        "RGB"
    ).get_flattened_data()
    last = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("run/mean_return")[-1]
    assert (last.step, last.value) == (summary["env_steps"], pytest.approx(summary["mean_return"]))
    code, output = run_command("evaluate", tmp_path, "--episodes", 10, "--json")
    assert json.loads(output)["mean_return"] > 400


def test_synchronous_runs_with_one_seed_give_identical_weights(tmp_path):
    # Skipped rows and two chunks a batch are where timing could leak in.
    overrides = {"tables.paths.max_lag": 0, "env.lanes": 30}
    files = []
    for name in "ab":
        millpond.train(
            "cartpole",
            env="NextStepCartPole",
            steps=20_000,
            seed=3,
            overrides=overrides,
            plugins=[PLUGIN],
            out=tmp_path / name,
        )
        files.append(millpond.load_policy(tmp_path / name).state_dict())
    assert files[0]["encoder.parts.0.moments.count"].tolist() == [20_480] * 4
    assert all(files[0][name].equal(files[1][name]) for name in files[0])


@pytest.mark.learning
def test_dict_observations_a_cnn_multi_discrete_actions_and_a_second_learner(tmp_path):
    config = {
        "env": {"id": "Matching", "lanes": 16},
        "actor": {"chunk_length": 8},
        "policy": {"cnn_features": 16, "normalize_obs": True},
        "tables": {"paths": {"max_lag": 1}, "copy": {}},
        "learners": {
            "main": {"batch_size": 256, "minibatch_size": 100, "learning_rate": 0.003},
            "side": {"algorithm": "onlooker", "table": "copy", "batch_size": 256, "factor": 10},
        },
    }
    summary = millpond.train(config, steps=30_000, until_return=1.9, plugins=PLUGIN, out=tmp_path)
    assert summary["stopped_by"] == "until_return"
    last = json.loads((tmp_path / "side/metrics.jsonl").read_text().splitlines()[-1])
    assert 15 < last["figures"]["scaled_reward"] <= 20


def test_a_failing_actor_shows_its_error_and_leaves_no_process(tmp_path, marked):
    code, output = run_command(
        *("train", "cartpole", "--env=Breaks", "--plugin", PLUGIN, "--out", tmp_path),
        "--set=env.lanes=1",
        variables=marked,
    )
    assert code == 1
    assert "error: actor-0 exited with 1" in output
    assert "RuntimeError: the wheel came off" in output


def start_long_run(launch, tmp_path, marked):
    run = launch("train", "cartpole", *ENDLESS, "--out", tmp_path, variables=marked)
    metrics = tmp_path / "metrics.jsonl"
    eventually(lambda: metrics.exists() and metrics.read_text())
    return run


def test_ctrl_c_on_a_terminal_saves_the_policy_and_leaves_no_process(tmp_path, marked, launch):
    ours, theirs = pty.openpty()
    run = launch(
        *("train", "cartpole", *ENDLESS, "--out", tmp_path),
        variables=marked | {"TERM": "xterm", "COLUMNS": "120"},
        stdout=theirs,
    )
    os.close(theirs)
    screen = b""
    while b"steps/s" not in screen:
        screen += os.read(ours, 65536)
    run.send_signal(signal.SIGINT)
    with suppress(OSError):
        while part := os.read(ours, 65536):
            screen += part
    os.close(ours)
    assert run.wait(60) == 130
    assert b"\x1b[" in screen
    assert b"Traceback" not in screen
    assert json.loads((tmp_path / "summary.json").read_text())["stopped_by"] == "interrupt"
    assert millpond.load_policy(tmp_path).action_space.n == 2


def test_services_leave_even_when_train_is_killed(tmp_path, marked, launch):
    start_long_run(launch, tmp_path, marked).kill()
    assert eventually(lambda: not processes_naming(f"TEST_RUN_MARK={tmp_path}"))


def test_an_installed_wheel_trains_outside_the_checkout(tmp_path):
    def python(*arguments, **options):
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options)

    python("-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--no-index", "-t", site, *tmp_path.glob("*.whl"))
    packages = {
        "millpond",
        "millpond_actor",
        "millpond_core",
        "millpond_learner",
        "millpond_replay",
    }
    assert {each.parent.name for each in site.glob("*/__init__.py")} == packages
    installed = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    output = python(site / "bin/millpond", "train", "cartpole", "--steps=4096", **installed).stdout
    assert "after 4,096 steps" in output
    assert len(list(tmp_path.glob("runs/cartpole-*/policy.safetensors"))) == 1
    assert list(site.glob("millpond_learner/algorithms/__pycache__/ppo*"))
