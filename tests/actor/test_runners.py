"""Single environments as vectors: the three runners, seeds, failures and snapshots."""

import copy
import pickle

import numpy as np
import pytest

from millpond import ConfigError, EnvError, make_vector
from millpond_actor.vectors.base import copied
from millpond_actor.vectors.seeds import Numbering
from millpond_core.system.plugins import load_plugins
from support import PLUGIN, WALKERS

load_plugins([WALKERS])
RUNNERS = ["sequential", "threads", "processes"]


@pytest.fixture(autouse=True)
def workers_load_only_the_light_plugin(monkeypatch):
    monkeypatch.setattr("millpond_core.system.plugins.loaded", [WALKERS])


def walkers(runner="sequential", lanes=5, options=None, **kwargs):
    workers = 1 if runner == "sequential" else 2
    return make_vector(
        "Walker", lanes, runner=runner, workers=workers, kwargs=kwargs, options=options
    )


def play(vector, steps=20):
    actions = np.random.default_rng(0).integers(0, 2, (steps, vector.lanes))
    return [copied(vector.step(each)._asdict() | {"hash": vector.state_hash()}) for each in actions]


def events(diary, kind):
    return len(list(diary.glob(f"{kind}*")))


@pytest.mark.parametrize("runner", RUNNERS)
def test_every_runner_gives_the_same_steps_and_repeats_them_from_a_snapshot(runner):
    with walkers() as reference, walkers(runner) as vector:
        np.testing.assert_equal(vector.reset(7), reference.reset(7))
        np.testing.assert_equal(play(vector, 3), play(reference, 3))
        snapshot = vector.clone_state()
        expected = play(reference)
        # Several episodes are truncated, so the clocks of the time limits matter.
        assert sum(step["truncated"].sum() for step in expected) > 3
        np.testing.assert_equal(play(vector), expected)
        for _ in range(2):
            vector.restore_state(snapshot)
            np.testing.assert_equal(play(vector), expected)

        del snapshot.states[3]["told"]
        with pytest.raises(EnvError, match="lane 3 .* restore_state: KeyError"):
            vector.restore_state(snapshot)
        assert vector.state_hash() == reference.state_hash()
        np.testing.assert_equal(play(vector), play(reference))


def test_a_snapshot_fits_another_vector_of_the_same_environment_only():
    with walkers() as one, walkers("threads") as other:
        obs = copied(one.reset(1))
        snapshot = one.clone_state()
        np.testing.assert_equal(other.restore_state(snapshot), obs)
        np.testing.assert_equal(play(other), play(one))
    for unlike in (walkers(lanes=4), walkers(version="2")):
        with unlike, pytest.raises(EnvError, match="this snapshot has 5 lanes"):
            unlike.restore_state(snapshot)


@pytest.mark.parametrize(
    ("seed", "firsts"),
    [(10, [10, 11, 12]), ([9, 2, 5], [9, 2, 5]), ([0, 2**32 - 1, 1], [0, 2**32 - 1, 1])],
)
def test_every_episode_gets_a_new_seed_and_the_options(seed, firsts):
    with walkers(lanes=3, options={"tag": 4}) as vector:
        assert vector.reset(seed)["told"].tolist() == [[each, 4] for each in firsts]
        seeds = {}
        for step in play(vector, 40):
            assert step["next_obs"]["told"].tolist() == [[each, 4] for each in step["seed"]]
            seeds |= zip(step["episode_id"].tolist(), step["seed"].tolist(), strict=True)
    assert len(set(seeds.values())) == len(seeds) >= 24


def test_with_no_seed_two_vectors_differ():
    with walkers() as one, walkers() as other:
        assert one.reset()["told"].tolist() != other.reset()["told"].tolist()


def test_actors_that_share_a_counter_share_no_seed(serve):
    reserve = serve().reserve_seeds
    actors = [Numbering(2**32 - 5, reserve) for _ in range(3)]
    seeds = np.concatenate([actor.take(700)[1] for _ in range(9) for actor in actors])
    assert len(np.unique(seeds)) == len(seeds) == 27 * 700


@pytest.mark.parametrize(
    ("seed", "reason"),
    [
        (-1, "lane 0 is -1"),
        (2**32 - 2, "lane 2 is 4294967296"),
        ([1, 2], "2 seeds for 3 lanes"),
        ([1, 2.0, 3], "lane 1 is 2.0"),
        ("7", "a seed is a whole number"),
    ],
)
def test_a_wrong_seed_resets_no_lane(seed, reason):
    with walkers(lanes=3) as vector:
        vector.reset(0)
        before = vector.state_hash()
        with pytest.raises(EnvError, match=reason):
            vector.reset(seed)
        assert vector.state_hash() == before


@pytest.mark.parametrize(
    ("actions", "reason"),
    [
        ([0, 1, 3], "action of lane 2 is 3"),
        ([0, 0.5, -1], "action of lane 1 is 0.5"),
        ([0, np.nan, 1], "lane 1 is nan"),
        ([0, 1], r"shape \[3\]"),
        (["a", "b", "c"], "need numbers"),
    ],
)
def test_a_wrong_action_moves_no_lane(actions, reason, tmp_path):
    with walkers(lanes=3, diary=str(tmp_path)) as vector:
        vector.reset(0)
        with pytest.raises(EnvError, match=reason):
            vector.step(actions)
        assert events(tmp_path, "stepped") == 0
        vector.step([0, 0, 0])


@pytest.mark.parametrize("runner", RUNNERS)
def test_the_lowest_failure_is_raised_once_every_lane_is_done(runner, tmp_path):
    with walkers(runner, fault="raise", diary=str(tmp_path)) as vector:
        vector.reset(100)
        with pytest.raises(EnvError, match="lane 1 .* step: RuntimeError: seed 101 fell") as raised:
            vector.step([0, 2, 2, 0, 0])
        assert (raised.value.lane, events(tmp_path, "stepped")) == (1, 3)
        assert "walkers.py" in raised.value.__notes__[0]
        with pytest.raises(EnvError, match=r"needs reset\(\)"):
            vector.step([0] * 5)
        vector.reset(0)
        vector.step([0] * 5)
    vector.close()
    assert events(tmp_path, "closed") == 5
    with pytest.raises(EnvError, match="closed"):
        vector.reset()


def test_a_worker_that_dies_is_named():
    with walkers("processes", fault="crash") as vector:
        vector.reset(0)
        with pytest.raises(EnvError, match="process of lanes 2 to 4 was killed by SIGKILL"):
            vector.step([0, 0, 0, 2, 0])


@pytest.mark.parametrize("runner", RUNNERS)
def test_a_failed_constructor_closes_the_lanes_that_it_made(runner, tmp_path):
    with pytest.raises(EnvError, match="create: OSError: no more licences"):
        walkers(runner, lanes=8, diary=str(tmp_path), most=3)
    assert events(tmp_path, "closed") == events(tmp_path, "made") >= 3


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_a_vector_cannot_be_copied(duplicate):
    with walkers() as vector, pytest.raises(TypeError, match="cannot be copied"):
        duplicate(vector)


@pytest.mark.parametrize("method", ["clone_state", "state_hash", "render"])
@pytest.mark.parametrize(
    ("id", "backend"),
    [("Counter", "gymnasium"), ("CartPole-v1", "envpool")],
    ids=["own", "envpool"],
)
def test_an_environment_says_what_it_cannot_do(method, id, backend):
    load_plugins([PLUGIN])
    with make_vector(id, 2, backend=backend) as vector:
        vector.reset(0)
        with pytest.raises(ConfigError, match=f'"{id}" cannot {method}'):
            getattr(vector, method)()
        assert vector.step([0, 0]).reward.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("id", "settings", "reason"),
    [
        ("CartPole-v1", {"backend": "envpool", "options": {"a": 1}}, "no env.options"),
        ("CartPole-v1", {"backend": "envpool", "runner": "processes"}, "threads of its own"),
        ("NextStepCartPole", {"options": {"low": 0}}, "only their first episodes"),
        ("NextStepCartPole", {"workers": 2}, "takes no runner"),
        ("Counter", {"runner": "sequential", "workers": 2}, "has one worker"),
    ],
)
def test_settings_that_a_vector_would_ignore_are_refused(id, settings, reason):
    load_plugins([PLUGIN])
    with pytest.raises(ConfigError, match=reason):
        make_vector(id, 2, **settings)
