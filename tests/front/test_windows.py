"""Whole runs that learn from a window table."""

import json

import pytest
import torch

import millpond
from millpond.launch.evaluation import evaluate
from support import PLUGIN

pytestmark = pytest.mark.learning


def test_dqn_learns_cartpole_at_its_limiters_pace(tmp_path):
    summary = millpond.train("cartpole-dqn", steps=25_000, out=tmp_path)
    assert evaluate(tmp_path, 10, 0, deterministic=True)["mean_return"] > 80
    table = json.loads((tmp_path / "replay-server.json").read_text())["tables"]["windows"]
    assert 25_000 <= summary["env_steps"] <= table["inserted_steps"]
    served = table["served_windows"]["ring"]
    assert served == table["priority_updates"] == summary["updates"] * 16 * 128
    # These are the tolerance, one chunk's draws, two prefetches that were given back, and the
    # draws of the two windows in each lane that became ready only as the actor left.
    most_owed = 2048 + 4 * 512 + 2 * 8 * 128 + 4 * 2 * 32
    assert -2048 <= 4 * (table["ready_steps"] - 2000) - served <= most_owed


def test_one_run_trains_a_policy_from_paths_and_a_world_model_from_scored_windows(tmp_path):
    windows = {"kind": "window", "window": 2, "min_size": 2000, "keep_prob": 1}
    world = {"algorithm": "world-model", "contacts": "odd", "hidden": [32], "batch_size": 32}
    config = {
        "env": {"id": "Counter", "lanes": 8, "record_info": ["count", "odd"]},
        "tables": {
            "paths": {"max_lag": 1},
            "windows": windows | {"scorer": {"kind": "last-steps", "above": 2}},
        },
        "learners": {
            "main": {"batch_size": 256},
            "world": world | {"learning_rate": 0.01, "contact_coef": 1},
        },
    }
    millpond.train(config, steps=30_000, plugins=[PLUGIN], out=tmp_path, in_process=True)
    table = json.loads((tmp_path / "replay-server.json").read_text())["tables"]["windows"]
    archived = table["archive_fill_ratio"]["late"] * 100_000
    assert archived == pytest.approx(table["inserted_steps"] / 3, abs=8)
    assert table["served_windows"]["late"] > 0
    model = millpond.load_policy(tmp_path / "world")
    states, logits = model.rollout(torch.zeros(1, 1), torch.zeros(1, 3, dtype=torch.int64))
    assert states.flatten().tolist() == pytest.approx([1, 2, 3], abs=0.1)
    assert (logits.flatten() > 0).tolist() == [True, False, True]
