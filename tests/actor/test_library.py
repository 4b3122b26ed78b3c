"""Simulators in C and C++."""

import runpy

import numpy as np
import pytest
from gymnasium import spaces

from millpond import ConfigError, EnvError, make_vector
from millpond_actor.vectors.base import copied
from support import GALLERY, ROOT, compiled

PLAYERS = runpy.run_path(str(GALLERY / "baselines.py"))


def echo(folder, name, *flags, choices=3):
    source = ROOT / "tests/plugins/echo.cpp"
    return compiled(source, folder, f'-DNAME="{name}"', f"-DCHOICES={choices}", *flags)


def play(vector, obs, steps):
    history = []
    rng = np.random.default_rng(0)
    for _ in range(steps):
        masks = obs["action_mask"].items()
        action = {name: (rng.random(mask.shape) + mask).argmax(1) for name, mask in masks}
        step = vector.step(action | {"shoot": rng.random((vector.lanes, 2))})
        history.append(copied(step._asdict()) | {"hash": vector.state_hash()})
        obs = step.obs
    return history


def test_a_cpp_simulator_gets_its_seeds_options_and_choices(tmp_path):
    options = {"map": {"wet": True}}
    with make_vector("Echo", 2, library=echo(tmp_path, "Echo"), options=options) as vector:
        assert vector.identity[:3] == ("Echo", "echo 2", 2**64 - 1)
        assert vector.spaces.action == spaces.Discrete(3)
        assert vector.reset([2**32 - 1, 4]).tolist() == [[2**32 - 1, 1, 0], [4, 1, 0]]
        step = vector.step([1, 0])
        assert step.next_obs[:, 0].tolist() == [1, 0]
        assert step.info["raw_reward"].tolist() == [2**63 - 2, 2**63 - 1]
        assert step.info["ticks"].tolist() == [1, 1]
        for method in ("clone_state", "state_hash", "render"):
            with pytest.raises(ConfigError, match=f"cannot {method}"):
                getattr(vector, method)()
        with pytest.raises(EnvError, match="lane 1 .* two is too many"):
            vector.step([0, 2])


def test_a_numpy_value_reaches_a_simulator_as_json(tmp_path):
    options = {"map": {"wet": np.True_}, "by_number": {1: np.arange(2)}}
    with make_vector("Wet", 1, library=echo(tmp_path, "Wet"), options=options) as vector:
        assert vector.reset([4]).tolist() == [[4, 1, 0]]


def test_plain_coordinates_are_clipped_to_their_range(tmp_path):
    with make_vector("Steer", 1, library=echo(tmp_path, "Steer", choices=0)) as vector:
        vector.reset()
        assert vector.step([[-0.5, 7]]).next_obs.tolist() == [[0, -0.5, 1]]


@pytest.mark.parametrize(
    ("flag", "reason"),
    [
        ("-DNO_STEP", "echo0.so lacks millpond_step"),
        ("-DHALF_A_SNAPSHOT", "echo0.so lacks millpond_restore_state"),
        (
            "-DVERSION=99",
            "echo0.so is for version 99 of millpond.h, but this Millpond has version 1",
        ),
    ],
)
def test_a_library_that_does_not_fit_the_header_is_refused_by_name(flag, reason, tmp_path):
    with pytest.raises(ConfigError, match=reason):
        make_vector("Unfit", 1, library=echo(tmp_path, "Unfit", flag))


def test_other_files_and_wrong_settings_are_refused(gallery):
    with pytest.raises(ConfigError, match="nothing.so.* is not a file"):
        make_vector("Gallery", 1, library="nothing.so")
    with pytest.raises(ConfigError, match="cannot load the library .*gallery.c"):
        make_vector("Gallery", 1, library=GALLERY / "gallery.c")
    with pytest.raises(ConfigError, match="the only setting is gamma"):
        make_vector("Gallery", 1, library=gallery, kwargs={"gama": 1})


@pytest.mark.parametrize("runner", ["threads", "processes"])
def test_the_game_is_the_same_on_each_runner_and_after_a_restore(runner, gallery, monkeypatch):
    monkeypatch.setattr("millpond_core.system.plugins.loaded", [])
    with (
        make_vector("Gallery", 7, library=gallery) as reference,
        make_vector("Gallery", 7, library=gallery, runner=runner, workers=2) as vector,
    ):
        expected = play(reference, reference.reset(3), 150)
        vector.reset(3)
        snapshot = vector.clone_state()
        assert any(step["info"]["censored"].any() for step in expected)
        for _ in range(2):
            np.testing.assert_equal(play(vector, vector.restore_state(snapshot), 150), expected)

        state = snapshot.states[4]
        snapshot.states[4] = state[:9] + bytes([state[9] ^ 1]) + state[10:]
        with pytest.raises(EnvError, match="lane 4 .* the snapshot is corrupt"):
            vector.restore_state(snapshot)
        assert vector.state_hash() == expected[-1]["hash"]
        assert np.array_equal(vector.render(6), reference.render(6))


def test_only_the_chosen_branch_of_an_action_is_checked(gallery):
    with make_vector("Gallery", 2, library=gallery) as vector:
        vector.reset(0)
        action = {"kind": [0, 1], "wait": [1, 99], "shoot": [[np.nan, 5], [0.5, 0.5]]}
        assert vector.step(action).info["ticks"].tolist() == [2, 4]
        with pytest.raises(EnvError, match='action "shoot" of lane 0'):
            vector.step(action | {"kind": [1, 1]})
        with pytest.raises(EnvError, match="dict with the keys"):
            vector.step({"kind": [0, 0]})


def test_the_script_plays_far_better_than_chance(gallery):
    random, scripted = (
        PLAYERS["scores"](gallery, PLAYERS[name], 100).mean() for name in ("at_random", "by_script")
    )
    assert abs(random) < 100
    assert scripted > 500
