"""Experiment trackers, with the real packages, and evaluations in another environment."""

import json
import logging
import os
import shutil
import time
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from PIL import Image

import millpond
from millpond.launch import trackers
from millpond.launch.evaluation import evaluate
from millpond_core.system.run_folder import read_lines
from support import ROOT, lines_of, scalars_of

CONFIG = {
    "env": {"lanes": 8, "log_info": ["hit (%)"]},
    "evaluation": {"every_steps": 10**9, "episodes": 2, "video": True},
    "learners": {"main": {"batch_size": 256}},
}


class Lamp(gymnasium.Env):
    """Pays `pay` on each of three steps, and shows the step."""

    observation_space = gymnasium.spaces.Box(0, 3, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, pay=1.0, tip=0.0, render_mode=None):
        self.pay, self.render_mode = pay + tip, render_mode

    def reset(self, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.float32([self.steps]), self.pay, self.steps == 3, False, {"hit (%)": 50}

    def render(self):
        return np.full((8, 8, 3), 80 * self.steps, np.uint8)


def train(out, steps, names=(), env=Lamp, **keys):
    keys |= {"run.trackers": [*names]}
    return millpond.train(
        CONFIG, env=env, steps=steps, out=out, overrides=keys, in_process=True, progress=False
    )


@pytest.fixture
def offline(tmp_path, monkeypatch):
    variables = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        **{f"WANDB_{each}_DIR": tmp_path / "home" for each in ("CACHE", "CONFIG", "DATA")},
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.chdir(tmp_path)


def train_and_resume(out, name):
    train(out, 512, [name])
    train(out, 1024, [name], **{"learners.main.learning_rate": 0.002})


def records_of(path):
    """The records of a W&B run's file: blocks of 32 KiB, each with pieces that have a header."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, whole = path.read_bytes(), 7, b""
    while at < len(data):
        if (room := -at % 32768) < 7:
            at += room
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        whole += data[at + 7 : at + 7 + size]
        at += 7 + size
        if kind in (1, 4):
            yield Record.FromString(whole)
            whole = b""


def test_wandb_holds_one_run_across_a_resume(offline, tmp_path, caplog):
    train_and_resume(tmp_path / "run", "wandb")
    parts = sorted((tmp_path / "run/wandb").glob("offline-run-*"))
    records = [each for part in parts for each in records_of(next(part.glob("*.wandb")))]
    assert (len(parts), len({r.run.run_id for r in records if r.HasField("run")})) == (2, 1)

    def values(items):
        return {
            each.key or "/".join(each.nested_key): json.loads(each.value_json) for each in items
        }

    configs = [values(each.config.update) for each in records if each.HasField("config")]
    rates = [each["learners"]["main"]["learning_rate"] for each in configs if "learners" in each]
    assert rates == [0.001, 0.002]
    rows = [values(each.history.item) for each in records if each.HasField("history")]

    def series(name):
        return {row["env_steps"]: row[name] for row in rows if name in row}

    assert series("evaluation/mean_return") == {512: 3, 1024: 3}
    assert series("run/mean_return").items() >= {512: 3, 1024: 3}.items()
    assert (series("info/hit (%)")[512], 1024 in series("figures/entropy")) == (50, True)
    assert [len([*part.glob("files/media/videos/**/*.gif")]) for part in parts] == [1, 1]
    assert not [each for each in caplog.messages if "tracker" in each and "failed" in each]


def test_mlflow_holds_one_run_across_a_resume(offline, tmp_path):
    train_and_resume(tmp_path / "run", "mlflow")
    import mlflow

    client = mlflow.MlflowClient(os.environ["MLFLOW_TRACKING_URI"])
    (run,) = client.search_runs(["0"])

    def series(name):
        return {each.step: each.value for each in client.get_metric_history(run.info.run_id, name)}

    assert (run.info.status, run.data.params["learners.main.batch_size"]) == ("FINISHED", "256")
    assert series("evaluation/mean_return") == {512: 3, 1024: 3}
    assert series("run/mean_return").items() >= {512: 3, 1024: 3}.items()
    assert series("info/hit ___")[512] == 50
    artifacts = Path(run.info.artifact_uri.removeprefix("file://"))
    config = json.loads((artifacts / "config.json").read_text())
    assert config["learners"]["main"]["learning_rate"] == 0.002
    assert [Image.open(each).n_frames for each in artifacts.glob("videos/*.gif")] == [3, 3]


def test_with_no_tracker_named_there_are_only_the_runs_own_files(offline, tmp_path, monkeypatch):
    monkeypatch.setattr(trackers, "HelperProcess", None)
    train(tmp_path / "run", 256)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    (line,) = read_lines(tmp_path / "run/evaluations.jsonl")
    assert Image.open(tmp_path / "run" / line["video"]).n_frames == 3
    assert scalars_of(tmp_path / "run/tensorboard")["evaluation/mean_return"] == [(256, 3)]

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    tags = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Tags()
    assert (tags["images"], tags["tensors"]) == (["evaluation/video"], ["config"])


def test_your_own_tracker_is_told_the_id_that_its_run_has_stored(tmp_path):
    @millpond.register_tracker("notes")
    class Notes(millpond.Tracker):
        def close(self):
            (self.folder / "id.txt").write_text(self.run_id)

    shutil.copy(ROOT / "tests/cases/tracking-format-1.json", tmp_path / "tracking.json")
    train(tmp_path, 256, ["notes"])
    assert (tmp_path / "id.txt").read_text() == "0123456789abcdef0123456789abcdef"


@pytest.mark.parametrize("fault", ["raises", "hangs", "crashes", "cannot start"])
def test_a_faulty_tracker_costs_one_warning(fault, tmp_path, caplog, monkeypatch):
    class Faulty(millpond.Tracker):
        def __init__(self, *run):
            assert fault != "cannot start"

        def log(self, metrics, steps):
            {"raises": lambda: 1 / 0, "hangs": lambda: time.sleep(999), "crashes": os.abort}[
                fault
            ]()

    millpond.register_tracker(fault)(Faulty)
    monkeypatch.setattr(trackers, "ANSWER_SECONDS", 8.0)
    assert train(tmp_path, 1024, [fault])["stopped_by"] == "steps"
    (warning,) = [each for each in caplog.records if each.levelno >= logging.WARNING]
    assert f'the tracker "{fault}" failed' in warning.message
    if fault == "hangs":
        # All the updates were made while its first call had yet to be given up.
        assert (tmp_path / "metrics.jsonl").stat().st_mtime < warning.created
        assert len(lines_of(tmp_path)) == 4


def test_an_unknown_tracker_is_refused_before_anything_starts(tmp_path):
    with pytest.raises(millpond.ConfigError, match='unknown tracker "wand".*"wandb"'):
        train(tmp_path / "run", 256, ["wand"])
    assert not (tmp_path / "run").exists()


def test_evaluations_change_one_keyword_and_keep_the_others(tmp_path):
    keys = {"env.kwargs": {"pay": 2.0, "tip": 0.5}, "evaluation.env.kwargs.pay": 10.0}
    summary = train(tmp_path, 256, **keys)
    assert (summary["mean_return"], summary["evaluation"]["mean_return"]) == (7.5, 31.5)
    assert evaluate(tmp_path, 2, seed=0, deterministic=True)["mean_return"] == 31.5
    with pytest.raises(millpond.ConfigError, match='"evaluation.env.lane"'):
        train(tmp_path / "other", 256, **{"evaluation.env.lane": 1})
    with pytest.raises(millpond.ConfigError, match="evaluation.env cannot be made.*pya"):
        train(tmp_path / "other", 256, **{"evaluation.env.kwargs.pya": 1})


def test_an_environment_that_cannot_be_filmed_is_still_evaluated(tmp_path, caplog):
    unseen = type("Unseen", (Lamp,), {"render": gymnasium.Env.render})
    summary = train(tmp_path, 512, env=unseen, **{"evaluation.every_steps": 256})
    assert summary["evaluation"]["mean_return"] == 3
    assert sum("have no video" in each for each in caplog.messages) == 1


def test_an_atari_run_trains_on_lives_and_evaluates_on_whole_games(tmp_path):
    config = {
        "run": {"steps": 2048},
        "env": {
            "id": "SpaceInvaders-v5",
            "backend": "envpool",
            "lanes": 2,
            "record_info": ["lives"],
        },
        "actor": {"chunk_length": 64},
        "policy": {"hidden": [], "convolutions": {"obs": [[4, 8, 8, 0]]}, "cnn_features": 8},
        "evaluation": {"every_steps": 10**9, "episodes": 2, "max_steps": 5000},
        "tables": {"paths": {"max_lag": 1}, "kept": {"kind": "window", "capacity": 4096}},
        "learners": {"main": {"batch_size": 1024, "epochs": 1}},
    }
    config["env"] |= {"kwargs": {"episodic_life": True}, "log_info": ["lives:last"]}
    config["evaluation"]["env"] = {"kwargs": {"episodic_life": False}}
    summary = millpond.train(config, out=tmp_path, progress=False, in_process=True)
    table = millpond.open_snapshot(tmp_path)["kept"]
    steps = table.top_priorities(len(table))
    assert set(steps["lives"][steps["terminated"]].tolist()) == {0, 1, 2}
    assert summary["evaluation"]["info"] == {"lives:last": 0}
