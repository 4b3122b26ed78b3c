"""Whole runs with no actors, on a dataset that Minari has made."""

import warnings

import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer

import millpond
from millpond import ConfigError
from millpond.launch.evaluation import evaluate
from support import lines_of


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    # These are no real episodes, but their actions are those of a controller that balances.
    seen = np.random.default_rng(0).normal(0, 0.2, (5, 101, 4)).astype(np.float32)
    outcomes = {"rewards": np.ones(100), "terminations": np.zeros(100, bool)}
    outcomes["truncations"] = np.arange(100) == 99
    episodes = [
        EpisodeBuffer(observations=obs, actions=(obs[:-1, 2:].sum(1) > 0).astype(int), **outcomes)
        for obs in seen
    ]
    with warnings.catch_warnings(action="ignore"):  # Minari asks for authors and links.
        minari.create_dataset_from_buffers("balance-v0", episodes, env="CartPole-v1")
    return {
        "run": {"actors": 0},
        "tables": {"windows": {"kind": "window", "load": "balance-v0"}},
        "learners": {"main": {"algorithm": "bc", "learning_rate": 3e-3, "compile": False}},
    }


def test_a_clone_needs_no_environment_and_resumes(config, tmp_path):
    out = tmp_path / "run"
    config["policy"] = {"normalize_obs": True, "normalize_reward": True}
    for updates in (3, 6):
        millpond.train(config, steps=updates * 16 * 256, out=out, in_process=updates == 3)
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
