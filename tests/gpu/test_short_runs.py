"""Every algorithm trains, with its table and its learner on the GPU, and goes on after a stop."""

import json

import pytest

import millpond
from support import ROOT, lines_of

pytestmark = pytest.mark.cuda

PLUGIN = ROOT / "tests/plugins/unsigned.py"
WINDOWS = {"kind": "window", "capacity": 2000, "window": 3, "alpha": 0.5, "samples_per_insert": 1}
REPLAYING = {"table": "steps", "batch_size": 16, "gradient_steps": 2}
ON_POLICY = {"table": "steps", "batch_size": 64}
PPO = ON_POLICY | {"algorithm": "ppo", "minibatch_size": 32, "epochs": 2}
# Each has its table, its learner and its policy.
RUNS = {
    "ppo": ({"max_lag": 1}, PPO, {}),
    "ppo with an lstm": ({"max_lag": 1}, PPO, {"core": "lstm"}),
    "ppo with a gru": ({"max_lag": 1}, PPO, {"core": "gru"}),
    "reinforce": ({"whole_episodes": True}, ON_POLICY | {"algorithm": "reinforce"}, {}),
    "impala": ({}, ON_POLICY | {"algorithm": "impala"}, {}),
    "dqn": (WINDOWS, REPLAYING | {"algorithm": "dqn"}, {}),
    "sac": (WINDOWS, REPLAYING | {"algorithm": "sac"}, {}),
}


def train(name, folder, steps=512, overrides=None):
    table, learner, policy = RUNS[name]
    config = {
        "env": {"id": "Unsigned", "lanes": 4, "kwargs": {"continuous": name == "sac"}},
        "actor": {"chunk_length": 8, "device": "cuda"},
        "policy": policy,
        "tables": {"steps": table},
        "learners": {"main": learner},
    }
    return millpond.train(
        config, steps=steps, out=folder, overrides=overrides, plugins=[PLUGIN], progress=False
    )


@pytest.mark.parametrize("name", RUNS)
def test_it_trains_on_unsigned_observations(name, tmp_path):
    summary = train(name, tmp_path)
    assert (summary["env_steps"] >= 512, summary["skipped_updates"]) == (True, 0)
    assert summary["execution"] == ("eager" if name == "reinforce" else "cuda-graph")
    of_the_actor = (tmp_path / "logs/actor-0.log").read_text()
    assert ('execution is "cuda-graph"' in of_the_actor, "falls back" in of_the_actor) == (
        True,
        False,
    )
    assert "steps on cuda:0" in (tmp_path / "logs/replay-server.log").read_text()
    assert " on cuda:0" in (tmp_path / "logs/learner.log").read_text()
    assert "rebuilding" not in (tmp_path / "logs/actor-0.log").read_text()
    weights = millpond.load_policy(tmp_path).state_dict().values()
    assert all(each.is_cpu and each.isfinite().all() for each in weights)


def test_a_world_model_trains_beside_dqn(tmp_path):
    model = REPLAYING | {"algorithm": "world-model", "state": "obs.uint16"}
    train("dqn", tmp_path, 4096, {f"learners.world.{key}": value for key, value in model.items()})
    assert " on cuda:0" in (tmp_path / "logs/learner-world.log").read_text()
    assert json.loads((tmp_path / "world/summary.json").read_text())["execution"] == "cuda-graph"
    last = lines_of(tmp_path / "world")[-1]
    assert (last["skipped_updates"], last["figures"]["state_loss"] > 0) == (0, True)


def test_a_run_is_resumed(tmp_path):
    train("ppo", tmp_path, steps=256)
    assert train("ppo", tmp_path)["env_steps"] == 512 == 64 * len(lines_of(tmp_path))
