"""Evaluations beside training, logged info, the callback and the display."""

import json
import re
import time
from pathlib import Path

import pytest
import tomlkit
import torch

import millpond
from in_process import registered
from millpond.launch.display import Display
from millpond_core.system.run_folder import read_lines
from processes import children_of, service_of
from support import (
    DART,
    DARTS,
    EAGER,
    ENDLESS,
    eventually,
    lines_of,
    logged,
    run_command,
    scalars_of,
    scrape,
)


def test_a_success_rate_from_another_process_reaches_every_report(serve, launch, tmp_path):
    (tmp_path / "darts.toml").write_text(tomlkit.dumps(DARTS))
    server = serve(max_lag=1).server
    joining = ("--server", server.address, "--plugin", DART)
    launch("actor", *joining, "--runner=processes", "--workers=2")
    code, output = run_command(
        "learner", tmp_path / "darts.toml", "--out", tmp_path / "r", *joining
    )
    assert code == 0, output
    lines = lines_of(tmp_path / "r")
    assert 0.35 < lines[0]["info"]["success"] < 0.65
    assert (lines[-1]["info"]["success"] > 0.95, lines[-1]["mean_length"]) == (True, 3)
    scalars = scalars_of(tmp_path / "r/tensorboard")
    assert scalars["info/success"][-1] == (8192, pytest.approx(lines[-1]["info"]["success"]))
    assert scalars["run/mean_length"][-1] == (8192, 3)
    scraped = scrape(server.metrics_address)
    assert (scraped["millpond_info", "success"] > 0.95, scraped["millpond_episode_length",]) == (
        True,
        3,
    )


def test_evaluations_are_logged_and_the_last_is_of_the_final_policy(darts_run):
    evaluations = read_lines(darts_run / "evaluations.jsonl")
    steps = [line["env_steps"] for line in evaluations]
    assert (steps[0], steps[-1], steps) == (2048, 8192, sorted(set(steps)))
    last = {"env_steps": 8192, "mean_return": 3, "mean_length": 3, "info": {"success": 1}}
    assert json.loads((darts_run / "summary.json").read_text())["evaluation"] == last
    assert scalars_of(darts_run / "tensorboard")["evaluation/info/success"][-1] == (8192, 1)


def souring(marker, slow):
    """Returns a maker of `Dart` whose evaluations pay less each time, and may be slow."""

    resets = []  # It outlasts an environment, which each evaluation makes anew.

    def make():
        from dart import Dart

        env = Dart()
        if Path("/proc/self/comm").read_text() == "evaluator\n":
            reset = env.reset

            def reset_for_less(**keywords):
                resets.append(keywords)
                env.prize = 1 - len(resets)
                while slow and not Path(marker).exists():
                    time.sleep(0.05)
                return reset(**keywords)

            env.reset = reset_for_less
        return env

    return make


def test_training_does_not_wait_for_an_evaluation_and_the_best_policy_outlasts_a_worse(tmp_path):
    def let_it_go_on_at_the_end(line):
        if line["env_steps"] == 8192:
            (tmp_path / "go").touch()

    millpond.train(
        DARTS,
        env=registered(souring(str(tmp_path / "go"), slow=True)),
        overrides={"evaluation.every_steps": 512, "evaluation.episodes": 1},
        out=tmp_path,
        plugins=[DART],
        callback=let_it_go_on_at_the_end,
        progress=False,
    )
    first, last = read_lines(tmp_path / "evaluations.jsonl")
    assert [(e["env_steps"], e["best"]) for e in (first, last)] == [(512, True), (8192, False)]
    best, final = (millpond.load_policy(p) for p in (tmp_path / "best.safetensors", tmp_path))
    assert (best.return_moments.count, final.return_moments.count) == (512, 8192)
    assert not torch.equal(best.actor[0].weight, final.actor[0].weight)


def test_an_evaluation_that_hangs_costs_only_a_warning(tmp_path, caplog):
    summary = millpond.train(
        DARTS,
        env=registered(souring(str(tmp_path / "never"), slow=True)),
        overrides={"evaluation.every_steps": 8192, "actor.hang_seconds": 3},
        out=tmp_path,
        plugins=[DART],
        progress=False,
    )
    assert (summary["stopped_by"], summary["evaluation"]) == ("steps", None)
    assert "failed: the environment hung" in (tmp_path / "logs/learner.log").read_text()


def test_a_callback_gets_each_line_once_and_can_stop_a_run_that_then_resumes(tmp_path):
    seen = []

    def train(callback, steps):
        return millpond.train(
            DARTS,
            steps=steps,
            out=tmp_path,
            overrides=EAGER,
            plugins=[DART],
            callback=callback,
            progress=False,
        )

    summary = train(lambda line: seen.append(line) or len(seen) < 3, steps=10**9)
    assert (summary["stopped_by"], seen) == ("callback", lines_of(tmp_path)[:3])
    before = len(lines_of(tmp_path))
    seen.clear()
    assert train(seen.append, summary["env_steps"] + 2048)["stopped_by"] == "steps"
    assert (seen, len(seen)) == (lines_of(tmp_path)[before:], 4)


def test_a_callbacks_exception_comes_out_once_the_run_has_saved(tmp_path):
    with pytest.raises(ZeroDivisionError):
        millpond.train(
            DARTS,
            steps=10**9,
            overrides=EAGER,
            out=tmp_path,
            plugins=[DART],
            callback=lambda _: 1 / 0,
            progress=False,
        )
    assert millpond.load_policy(tmp_path).return_moments.count >= 512


@pytest.mark.parametrize("on_a_terminal", [False, True])
def test_the_display_shows_where_a_run_stands(on_a_terminal, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: on_a_terminal)
    line = {"env_steps": 250, "steps_per_second": 10, "mean_return": 12, "mean_length": 34}
    line |= {"fill_ratio": 0, "policy_lag": 1, "bottleneck": "actors"}
    with Display(tmp_path, 1000):
        text = json.dumps(line | {"evaluation": {"mean_return": 56}})
        (tmp_path / "metrics.jsonl").write_text(text + "\n")
    shown = capsys.readouterr().out
    for part in ("25% of 1,000, 0:01:15 left", "return 12.0", "length 34", "evaluation 56.0"):
        assert part in shown
    assert "bottleneck actors" in shown


def test_a_long_run_names_its_bottleneck_and_ends_its_evaluator_when_stopped(launch, tmp_path):
    train = launch(
        "train", "cartpole", *ENDLESS, "--set=evaluation.every_steps=1", "--out", tmp_path
    )
    assert logged(train, r"evaluation [\d.]+  bottleneck ([a-z]+)")
    (evaluator,) = children_of(service_of(train, "learner"))
    train.terminate()
    assert train.wait(60) == 130
    eventually(lambda: not Path(f"/proc/{evaluator}").exists())


def test_the_help_of_train_has_groups_and_examples():
    _, output = run_command("train", "--help")
    assert re.search(r"Your own code:\n  --plugin.*Examples:\n.*--from runs/a", output, re.S)
