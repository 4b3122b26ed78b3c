"""Runs whose services take turns in the calling process, and how a user's own faults come out."""

import os
import random
import signal
import sys
import traceback
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pexpect
import pytest
import tomlkit
import torch

import millpond
from millpond.launch import display
from millpond_core.system.run_folder import read_lines
from support import DART, DARTS, EAGER, ROOT, lines_of, run_command

SUSPECTS = ROOT / "tests/plugins/suspects.py"
SUSPECT = {
    "run": {"steps": 256},
    "env": {"id": "Suspect", "lanes": 4},
    "actor": {"chunk_length": 8},
    "policy": {"kind": "suspect"},
    "learners": {"main": {"algorithm": "suspect", "batch_size": 64}},
}
FAULTS = {
    "env.kwargs.fails": (KeyError, "# the environment's fault"),
    "learners.main.fails": (RuntimeError, "# the loss's fault"),
}


def train(config, out, **options):
    return millpond.train(config, out=out, **{"in_process": True, "progress": False} | options)


def weights_of(folder):
    return {name: each.tolist() for name, each in millpond.load_policy(folder).state_dict().items()}


def line_of(comment):
    return next(n for n, text in enumerate(SUSPECTS.read_text().splitlines(), 1) if comment in text)


@pytest.fixture
def suspect(tmp_path):
    """The arguments of a command that trains the suspects."""
    (tmp_path / "suspect.toml").write_text(tomlkit.dumps(SUSPECT))
    return ["train", tmp_path / "suspect.toml", "--plugin", SUSPECTS, "--out", tmp_path / "run"]


def on_a_terminal(arguments, stops):
    words = ["-m", "millpond", *map(str, arguments), "--in-process"]
    variables = os.environ | {"STOPS": stops}
    return pexpect.spawn(sys.executable, words, env=variables, encoding="utf-8", timeout=120)


def test_pdb_stops_in_a_policy_an_environment_and_a_loss_and_the_run_goes_on(suspect):
    asks_for_more = ["--set=actor.workers=2", "--set=learners.main.compile=true"]
    terminal = on_a_terminal(suspect + asks_for_more, stops="act step loss")
    for function, question, answer in [
        ("act", "obs.shape", "torch.Size([4, 1])"),
        ("step", "self.action_space", "Discrete(2)"),
        ("loss", "batch['action'].shape", "torch.Size([64])"),
    ]:
        terminal.expect(rf"suspects\.py\(\d+\){function}\(\)")
        terminal.expect_exact("(Pdb)")
        terminal.sendline(f"p {question}")
        terminal.expect_exact(answer)
        terminal.sendline("continue")
    terminal.expect_exact("Used up the steps after 256 steps")
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 0


def test_a_breakpoint_in_a_service_says_where_it_is_and_how_to_stop_there(suspect):
    code, output = run_command(*suspect, variables={"STOPS": "step"})
    line = line_of('is_first_visit("step")') + 1
    assert (code, f"{SUSPECTS}:{line}" in output, "--in-process" in output) == (2, True, True)


@pytest.mark.parametrize("key", FAULTS)
def test_a_users_exception_comes_out_as_it_was_raised(key, tmp_path):
    kind, comment = FAULTS[key]
    with pytest.raises(kind) as raised:
        train(SUSPECT, tmp_path, plugins=[SUSPECTS], overrides={key: True})
    frames = [(Path(each.filename), each.lineno) for each in traceback.extract_tb(raised.tb)]
    assert (SUSPECTS, line_of(comment)) in frames


@pytest.mark.parametrize("key", FAULTS)
def test_a_users_exception_in_a_service_comes_out_with_its_file_and_line(key, tmp_path):
    keys = {key: True, "actor.max_failures": 2}
    with pytest.raises(millpond.MillpondError) as raised:
        train(SUSPECT, tmp_path, plugins=[SUSPECTS], overrides=keys, in_process=False)
    assert f'File "{SUSPECTS}", line {line_of(FAULTS[key][1])}' in str(raised.value)


def test_ppo_reaches_the_weights_of_three_eager_processes(tmp_path):
    keys = EAGER | {"tables.paths.max_lag": 0, "learners.main.threads": 1}
    for name in ("one", "three"):
        train("cartpole", tmp_path / name, steps=10_000, overrides=keys, in_process=name == "one")
    assert weights_of(tmp_path / "one") == weights_of(tmp_path / "three")
    assert [line["policy_version"] for line in lines_of(tmp_path / "one")] == [2, 3, 4, 5, 6]


@pytest.mark.parametrize(("preset", "steps"), [("cartpole-dqn", 8000), ("pendulum-sac", 1600)])
def test_a_run_with_replay_repeats_whatever_else_the_process_does(preset, steps, tmp_path):
    def meddle(line):
        random.random(), np.random.rand(), torch.rand(1)

    evaluated = {"evaluation.every_steps": steps // 2, "evaluation.episodes": 2}
    train(preset, tmp_path / "a", steps=steps)
    train(preset, tmp_path / "b", steps=steps, overrides=evaluated, callback=meddle)
    train(preset, tmp_path / "c", steps=steps, seed=1)
    assert weights_of(tmp_path / "a") == weights_of(tmp_path / "b") != weights_of(tmp_path / "c")
    assert len(lines_of(tmp_path / "a")) > 3
    assert len([*read_lines(tmp_path / "b/evaluations.jsonl")]) == 2


@pytest.mark.learning
@pytest.mark.parametrize(("preset", "least"), [("cartpole-dqn", 475), ("pendulum-sac", -250)])
def test_dqn_and_sac_learn(preset, least, tmp_path):
    steps = 20_000 if "sac" in preset else None
    summary = train(preset, tmp_path, steps=steps, overrides={"evaluation.every_steps": 10**9})
    assert summary["evaluation"]["mean_return"] > least


def test_the_caller_keeps_its_generators_threads_and_signal_handlers(tmp_path):
    def state():
        generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state()
        handlers = [*map(signal.getsignal, (signal.SIGINT, signal.SIGTERM))]
        return *generators[:2], generators[2].tolist(), torch.get_num_threads(), handlers

    before = state()
    with torch.no_grad():
        train(DARTS, tmp_path, steps=1024, plugins=[DART], overrides={"learners.main.threads": 3})
        assert not torch.is_grad_enabled()
    assert state() == before


def test_an_interrupt_saves_and_processes_go_on_from_there(tmp_path):
    def interrupt(line):
        if line["updates"] == 3:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt, match="resumes"):
        train("cartpole-dqn", tmp_path, steps=10**9, callback=interrupt)
    steps = lines_of(tmp_path)[-1]["env_steps"]
    assert len(millpond.open_snapshot(tmp_path)["windows"]) > steps / 2
    summary = train("cartpole-dqn", tmp_path, steps=steps + 1000, in_process=False)
    assert summary["inserted_steps"] >= summary["env_steps"] >= steps + 1000


def test_a_table_with_no_limiter_starves_neither_side(tmp_path):
    keys = {"tables.windows.samples_per_insert": "none", "tables.windows.tolerance": "none"}
    summary = train("cartpole-dqn", tmp_path, steps=8000, overrides=keys)
    assert (summary["stopped_by"], summary["updates"] > 3) == ("steps", True)


def test_more_actors_are_refused(tmp_path):
    with pytest.raises(millpond.ConfigError, match="no further actors"):
        train("cartpole", tmp_path, actors=2)


@pytest.mark.parametrize("in_process", [True, False])
def test_a_function_serves_as_the_environment_and_a_new_one_replaces_it(in_process, tmp_path):
    for limit in (3, 5):
        summary = train(
            "ppo",
            tmp_path / str(limit),
            env=lambda limit=limit: gymnasium.make("MountainCar-v0", max_episode_steps=limit),
            steps=1,
            in_process=in_process,
        )
        assert summary["mean_return"] == -limit


def test_a_partial_leaves_the_name_of_its_class_alone(tmp_path):
    def car(limit=3):
        return gymnasium.make("MountainCar-v0", max_episode_steps=limit)

    millpond.register_env("car")(car)
    for env, limit in ((partial(car, limit=5), 5), ("car", 3)):
        assert train("ppo", tmp_path / str(limit), env=env, steps=1)["mean_return"] == -limit


def test_an_exception_in_an_evaluation_comes_out_once_the_run_has_saved(tmp_path):
    keys = {"evaluation.every_steps": 64, "evaluation.env.kwargs.fails": True}
    with pytest.raises(KeyError, match="missing"):
        train(SUSPECT, tmp_path, plugins=[SUSPECTS], overrides=keys)
    assert millpond.load_policy(tmp_path).layer.in_features == 1


def test_quitting_pdb_stops_the_run_as_ctrl_c_does(suspect):
    terminal = on_a_terminal(suspect, stops="step")
    terminal.expect_exact("(Pdb)")
    terminal.sendline("quit")
    terminal.expect(pexpect.EOF)
    assert (terminal.wait(), "Resume it" in terminal.before) == (130, True)


def test_an_environment_that_is_made_already_is_refused_with_the_cure(tmp_path):
    with pytest.raises(millpond.ConfigError, match="env=lambda"):
        train("ppo", tmp_path, env=gymnasium.make("CartPole-v1"))


@pytest.mark.parametrize("in_process", [True, False])
def test_the_display_shows_a_table_that_fills(in_process, tmp_path, capsys):
    config = {
        "run": {"steps": 1},
        "env": {"id": "Suspect", "lanes": 1, "kwargs": {"sleeps": 0.01}},
        "tables": {"windows": {"kind": "window", "min_size": 500}},
        "learners": {"main": {"algorithm": "dqn"}},
    }
    train(config, tmp_path, plugins=[SUSPECTS], progress=True, in_process=in_process)
    assert "min_size = 500 windows, and has had" in capsys.readouterr().out


def test_a_run_in_which_nothing_moves_says_who_waits_for_what(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(display, "STALL_SECONDS", 3.0)
    keys = {"env.kwargs.sleeps": 4, "env.lanes": 1, "actor.chunk_length": 2, "run.steps": 2}
    keys |= {"learners.main.batch_size": 2, "tables.paths.max_lag": 0}
    train(SUSPECT, tmp_path, plugins=[SUSPECTS], overrides=keys, progress=True, in_process=False)
    assert (
        'Nothing has moved for 3 s: the learner waits for a batch of table "paths", which has 0 '
        "steps ready and 0 open; the actor is stepping the environment."
    ) in capsys.readouterr().out
