"""Whole runs with no actors, on a dataset that Minari has made."""

import warnings

import gymnasium
import minari
import pytest

import millpond
from millpond import ConfigError
from millpond.launch.evaluation import evaluate
from support import lines_of


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    env = minari.DataCollector(gymnasium.make("CartPole-v1", max_episode_steps=100))
    for episode in range(5):
        obs, ended = env.reset(seed=episode)[0], False
        while not ended:
            obs, _, terminated, truncated, _ = env.step(int(obs[2] + obs[3] > 0))
            ended = terminated or truncated
    with warnings.catch_warnings(action="ignore"):  # Minari asks for authors and links.
        env.create_dataset("balance-v0")
    return {
        "run": {"actors": 0},
        "tables": {"windows": {"kind": "window", "load": "balance-v0"}},
        "learners": {"main": {"algorithm": "bc", "learning_rate": 3e-3, "compile": False}},
    }


def test_a_clone_needs_no_environment_and_resumes(config, tmp_path):
    out = tmp_path / "run"
    config["policy"] = {"normalize_obs": True, "normalize_reward": True}
    for updates in (3, 6):
        millpond.train(config, steps=updates * 16 * 256, out=out)
    assert [line["env_steps"] for line in lines_of(out)] == [n * 16 * 256 for n in range(1, 7)]
    with pytest.raises(ConfigError, match="give --env"):
        evaluate(out, 1, 0, True)
    assert evaluate(out, 4, 0, True, overrides={"env.id": "CartPole-v1"})["mean_return"] > 100


def test_an_evaluation_ends_an_offline_run_of_dqn(config, tmp_path):
    config["learners"]["main"]["algorithm"] = "dqn"
    config["evaluation"] = {"every_steps": 1, "episodes": 1}
    summary = millpond.train(
        config, env="CartPole-v1", steps=10**9, until_return=5, out=tmp_path / "run"
    )
    assert (summary["stopped_by"], summary["episodes"]) == ("until_return", 0)


def test_a_table_that_has_no_window_is_refused(config, tmp_path):
    config["tables"]["windows"] |= {"window": 101, "episode_ends": "drop"}
    with pytest.raises(ConfigError, match="has no window to draw"):
        millpond.train(config, out=tmp_path / "run")
