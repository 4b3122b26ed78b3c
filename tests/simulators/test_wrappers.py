"""The key env.wrappers."""

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

import millpond
from in_process import registered


@millpond.register_wrapper("Shifted")
class Shifted(gymnasium.ObservationWrapper):
    def __init__(self, env, by):
        super().__init__(env)
        self.by = by

    def observation(self, obs):
        return obs + self.by


def test_wrappers_go_on_in_order_with_their_keywords():
    wrappers = [
        {"name": "Shifted", "by": 100},
        {"name": "FrameStackObservation", "stack_size": 2, "padding_type": "zero"},
        "FlattenObservation",
        {"name": "TimeLimit", "max_episode_steps": 1},
    ]
    with millpond.make_vector("CartPole-v1", 2, wrappers=wrappers) as vector:
        assert vector.reset(0).round().tolist() == [[0] * 4 + [100] * 4] * 2
        assert vector.step(np.zeros(2, int)).truncated.all()


def test_a_vector_gets_gymnasiums_wrappers_for_vectors():
    name = registered(lambda n: SyncVectorEnv([lambda: gymnasium.make("CartPole-v1")] * n), True)
    with millpond.make_vector(name, 2, wrappers=[{"name": "ClipReward", "max_reward": 0.5}]) as v:
        v.reset(0)
        step = v.step(np.zeros(2, int))
    assert (step.reward.tolist(), step.info["raw_reward"].tolist()) == ([0.5] * 2, [1] * 2)


def test_wrappers_are_part_of_what_the_actors_of_a_run_must_agree_on():
    plain, wrapped = (
        millpond.make_vector("CartPole-v1", 1, wrappers=each).identity.config_hash
        for each in ([], ["FlattenObservation"])
    )
    assert plain != wrapped


def test_keywords_of_any_kind_are_part_of_what_they_must_agree_on():
    name = registered(lambda given: gymnasium.make("CartPole-v1"))
    long = np.arange(5000)
    values = [{0: 1, "a": 2}, {(1, 2): 3}, long, np.where(long == 2500, 0, long)]
    hashes = [
        millpond.make_vector(name, 1, kwargs={"given": each}).identity.config_hash
        for each in [*values, {0, 8}, {8, 0}]  # These two sets are printed in different orders.
    ]
    assert len(set(hashes[:5])) == 5
    assert hashes[4] == hashes[5]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"wrappers": ["TimeLimt"]}, 'unknown wrapper "TimeLimt"; did you mean "TimeLimit"'),
        ({"wrappers": ["TimeLimit"]}, "cannot make \"TimeLimit\": missing .* 'max_episode_steps'"),
        ({"wrappers": "ClipAction"}, "should list wrappers"),
        ({"wrappers": ["DictInfoToList"]}, 'no wrapper "DictInfoToList" for single environments'),
        ({"wrappers": ["ClipAction"], "backend": "envpool"}, "EnvPool takes no env.wrappers"),
    ],
)
def test_a_wrong_wrapper_is_refused(keywords, message):
    with pytest.raises(millpond.ConfigError, match=message):
        millpond.make_vector("CartPole-v1", 1, **keywords)


def test_a_list_serves_where_a_wrapper_declares_a_tuple_or_an_array():
    given = []

    @millpond.register_wrapper("Noting")
    def noting(env, crop: tuple[tuple[int, int], ...], keys: list[str], plain, size=(1, 1)):
        given.extend([crop, keys, plain, size])
        return env

    wrappers = [
        {"name": "ReshapeObservation", "shape": [3, 1]},
        {"name": "RescaleAction", "min_action": [0.0], "max_action": [1.0]},
        {"name": "Noting", "crop": [[0, 1]], "keys": ["a"], "plain": [2], "size": [3, 4]},
    ]
    with millpond.make_vector("Pendulum-v1", 1, wrappers=wrappers) as vector:
        assert vector.reset(0).shape == (1, 3, 1)
        assert vector.spaces.action == gymnasium.spaces.Box(0, 1, (1,))
    assert given == [((0, 1),), ["a"], [2], (3, 4)]
