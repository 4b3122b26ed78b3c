"""check-env, and whole runs on simulators with masks, memory and actions that take time."""

import json
import shutil
import subprocess

import pytest
from PIL import Image

import millpond
from millpond import ConfigError
from millpond.cli import env_report
from millpond.launch import evaluation
from millpond_core.system.plugins import load_plugins
from support import GALLERY, PLUGIN, WALKERS, run_command

load_plugins([WALKERS])


def test_check_env_describes_a_library(gallery):
    code, output = run_command("check-env", GALLERY / "gallery.toml", "--library", gallery)
    assert code == 0, output
    for words in ("Gallery, version 1", 'masked by "ducks_mask"', "steps/s", "snapshots: yes"):
        assert words in output
    assert output.endswith("render: yes\nno problems found\n")


def test_check_env_fails_on_an_environment_that_ignores_its_seed():
    given = ("Walker", "--plugin", WALKERS, "--set=env.kwargs.seeding=never", "--length=40")
    code, output = run_command("check-env", *given, "--json")
    assert (code, json.loads(output)["problems"][0][:15]) == (1, "episodes repeat")


@pytest.mark.parametrize(
    ("kwargs", "problem"),
    [
        ({}, None),
        ({"seeding": "once"}, "episodes repeat"),
        ({"fault": "raise"}, "RuntimeError: seed"),
        ({"fault": "shape"}, r'"place" is float64[1], but its space has float32[2]'),
        ({"fault": "nan"}, '"place" holds a number that is not finite'),
        ({"fault": "reward"}, "inf, not a finite float32"),
        ({"fault": "ticks"}, "not a whole number from 1 up"),
        ({"fault": "forgetful"}, "the snapshot lacks some state"),
    ],
)
def test_check_env_names_what_is_wrong(kwargs, problem):
    report = env_report.try_env("Walker", {"env.kwargs": kwargs, "env.lanes": 4}, 40)
    assert [problem in each for each in report["problems"]] == [True] * bool(problem)
    assert (problem or "no problems found") in env_report.describe(report)


def test_a_library_is_trained_on_threads_evaluated_and_filmed(gallery, tmp_path):
    code, output = run_command(
        *("train", GALLERY / "gallery.toml", "--library", gallery, "--out", tmp_path),
        *("--steps=8000", "--set=actor.workers=2"),
    )
    assert code == 0, output
    manifest = json.loads((tmp_path / "environment.json").read_text())
    assert int(manifest.pop("config_hash")) > 0
    stepped = {"runner": "threads", "lanes": 128, "workers": 2}
    assert manifest == {"format": 1, "id": "Gallery", "version": "1", **stepped}
    assert round(json.loads((tmp_path / "summary.json").read_text())["mean_return"], 6) % 1 == 0

    video = tmp_path / "round.gif"
    code, output = run_command(
        "evaluate", tmp_path, "--library", gallery, "--video", video, "--episodes=1", "--json"
    )
    assert (code, json.loads(output)["mean_return"] % 100) == (0, 0)
    with Image.open(video) as image:
        assert (image.size, image.n_frames > 10) == ((160, 160), True)
    with pytest.raises(ConfigError, match="must end in one of"):
        evaluation.evaluate(tmp_path, 1, 0, True, tmp_path / "round.txt")
    if shutil.which("ffmpeg"):
        millpond.make_vector("Gallery", 1, library=gallery).close()
        evaluation.evaluate(tmp_path, 1, 0, True, film := tmp_path / "round.mp4")
        subprocess.run(["ffmpeg", "-v", "error", "-i", film, "-f", "null", "-"], check=True)


@pytest.mark.learning
def test_recurrent_ppo_learns_the_gallery(gallery, tmp_path):
    summary = millpond.train(
        GALLERY / "gallery.toml", library=gallery, until_return=400, out=tmp_path
    )
    assert summary["stopped_by"] == "until_return"


@pytest.mark.learning
def test_memory_balances_a_pole_whose_velocity_is_hidden(tmp_path):
    summary = millpond.train("cartpole-memory", until_return=200, out=tmp_path)
    assert summary["stopped_by"] == "until_return"


@pytest.mark.learning
def test_snake_is_learnt_and_no_forbidden_move_is_made(tmp_path):
    overrides = {"tables.copy.kind": "path", "learners.side.algorithm": "referee"}
    overrides |= {"learners.side.table": "copy"}
    run = {"overrides": overrides, "plugins": [PLUGIN], "out": tmp_path}
    assert millpond.train("snake", until_return=4, **run)["stopped_by"] == "until_return"
    lines = (tmp_path / "side/metrics.jsonl").read_text().splitlines()
    figures = [json.loads(line)["figures"] for line in lines]
    assert sum(each["masked"] for each in figures) > 10_000
    assert sum(each["forbidden"] for each in figures) == 0
