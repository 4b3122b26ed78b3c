"""What a user wrote in a config or a call arrives as it was written."""

import datetime
import enum
import math
import tomllib
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch
from gymnasium import spaces

import millpond
from millpond.config import sources
from millpond.config.config import Config
from millpond.launch.folders import open_run_folder
from millpond.launch.resuming import read_config
from millpond_actor.settings import Assignment
from millpond_core.migrations import migrate_config
from millpond_core.policies.base import make_policy
from millpond_core.policies.files.policy_file import save_policy
from millpond_core.policies.settings import POLICIES
from millpond_core.policies.spaces.supported import Spaces
from millpond_core.system.run_folder import CHECKPOINT
from millpond_learner.algorithms.factory import make_algorithm

WRITTEN = {
    "sensors": {"tilt": {"gain": 2}, "noise": 1.0, "angle": [{"z": {}, "a": 1}]},
    "goal": (2, (0, "none")),
    "limits": [-math.inf, math.inf, math.nan],
    "nothing": None,
    "weights": np.array([[0.1, np.inf]], np.float32),
    "empty": np.zeros((0, 3), np.uint8),
    "count": np.int16(3),
    "by_cell": {(0, 1): True, 4: {1, 2}},
    "map": Path("levels/one"),
    "since": datetime.date(2020, 2, 29),
    "text": 'a "b"\n\x1b é',
}


@millpond.register_encoder("keeps-its-keywords")
class KeepsItsKeywords(torch.nn.Flatten):
    def __init__(self, space, **keywords):
        super().__init__()


def config_of(**overrides):
    keys = {key.replace("__", "."): value for key, value in overrides.items()}
    return Config.parse(sources.read("cartpole", keys))


def test_values_reach_the_config_file_and_the_actors():
    wrappers = [{"name": "Any", **WRITTEN}]
    given = config_of(env__kwargs=WRITTEN, env__options=WRITTEN, env__wrappers=wrappers)
    saved = Config.parse(sources.read(tomllib.loads(given.to_toml())))
    for env in (saved.env, Assignment.from_json(saved.assignment.to_json()).env):
        assert repr([env.kwargs, env.options, *env.wrappers]) == repr([WRITTEN, WRITTEN, *wrappers])
    assert saved.to_toml() == given.to_toml()


def test_values_reach_a_loaded_policy(tmp_path):
    section = {"encoder": "keeps-its-keywords", "encoder_kwargs": WRITTEN}
    both = Spaces(spaces.Box(-1, 1, (2,)), spaces.Discrete(2))
    save_policy(make_policy(POLICIES.parse(section, "policy"), both), tmp_path / "policy")
    assert repr(millpond.load_policy(tmp_path / "policy").settings.encoder_kwargs) == repr(WRITTEN)


def test_a_users_own_keys_keep_their_values():
    class Own(millpond.PolicySettings):
        limit: float = math.inf
        anything: Any = None
        pairs: list = []  # noqa: RUF012
        size: tuple[int, int] = (1, 2)

    given = Own.parse({"anything": (None,), "pairs": [(1, 2)], "size": np.array([3, 4])}, "policy")
    again = Own.parse(given.to_section(), "policy")
    assert [again.limit, again.anything, again.pairs] == [math.inf, (None,), [(1, 2)]]
    assert (again.size, given.to_section()["size"]) == ((3, 4), [3, 4])
    assert Own.parse(Own().to_section(), "policy").anything is None


def test_a_tuple_can_be_typed_in_toml():
    typed = sources.parse_assignments(['env.kwargs.goal=["$tuple", 2, 0]'])
    assert Config.parse(sources.read("cartpole", typed)).env.kwargs == {"goal": (2, 0)}
    with pytest.raises(millpond.ConfigError, match=r"env.kwargs.a = .* does not make a array"):
        config_of(env__kwargs={"a": ["$array", "float32", [3], [1]]})


@pytest.mark.parametrize(
    "value", [enum.IntEnum("Mode", "A").A, torch.ones(1), print, b"x"], ids=type
)
def test_what_would_arrive_changed_is_refused_by_its_name(value):
    with pytest.raises(millpond.ConfigError, match=r"env.kwargs.inner.odd holds a \w+, which"):
        config_of(env__kwargs={"inner": {"odd": [value]}})


def test_a_resumed_run_may_reorder_its_keywords_but_not_a_mapping_among_them(tmp_path):
    def resume(kwargs):
        config = read_config("cartpole", {"env.kwargs": kwargs}, tmp_path)
        with open_run_folder("run", tmp_path, "cartpole", config):
            (tmp_path / CHECKPOINT).touch()

    resume(WRITTEN)
    resume(dict(reversed(WRITTEN.items())))
    with pytest.raises(millpond.ConfigError, match="env.kwargs.sensors was {'tilt'"):
        resume(WRITTEN | {"sensors": dict(reversed(WRITTEN["sensors"].items()))})


@pytest.mark.parametrize(("is_of_a_run", "order"), [(True, "az"), (False, "za")])
def test_an_older_run_keeps_the_sorted_order_that_its_actors_had(is_of_a_run, order):
    sections = {"format": 2, "env": {"kwargs": {"scales": {"z": 1, "a": 2}}}, "policy": {}}
    assert "".join(migrate_config(sections, is_of_a_run)["env"]["kwargs"]["scales"]) == order


@pytest.mark.parametrize(("given", "expected"), [(None, -3.0), (-1.0, -3.0), (0.0, 0.0)])
def test_a_warm_start_keeps_its_noise_unless_another_is_given(given, expected, tmp_path):
    both = Spaces(spaces.Box(-1, 1, (2,)), spaces.Box(-1, 1, (1,)))
    source = make_policy(POLICIES.parse({"initial_log_std": -1.0}, "policy"), both)
    source.head.log_std.data.fill_(-3)
    source.critic[-1].bias.data.fill_(1)  # Its critic has been trained, so it is no clone.
    save_policy(source, tmp_path / "source")
    keys = {"env.id": "any", "run.start_from": str(tmp_path / "source")}
    keys |= {} if given is None else {"policy.initial_log_std": given}
    job = read_config({}, keys, None).job("main", tmp_path)
    policy = make_algorithm(job, both, torch.device("cpu"), example=None).policy
    assert policy.head.log_std.item() == expected
