"""A learner that is started again on its folder."""

import pytest

import millpond
from millpond import ConfigError
from millpond.config import sources
from millpond.config.config import Config
from millpond.launch.folders import open_run_folder
from millpond_learner.saving.checkpoint import load_checkpoint
from support import ENDLESS, eventually, lines_of, logged, run_command


def test_a_stopped_and_then_killed_learner_goes_on_and_a_finished_one_stays_done(
    serve, launch, tmp_path
):
    client = serve(max_lag=1)
    joining = ("--server", client.server.address)
    command = ("learner", "cartpole", *joining, "--out", tmp_path)
    actor = launch("actor", *joining, "--linger")

    learner = launch(*command, *ENDLESS)
    eventually(lambda: len(lines_of(tmp_path)) >= 5)
    assert run_command(*command) == (2, f"error: another learner is writing to {tmp_path}\n")
    learner.terminate()
    assert learner.wait(60) == 130
    kept = lines_of(tmp_path)

    learner = launch(*command, *ENDLESS)
    eventually(lambda: len(lines_of(tmp_path)) >= len(kept) + 3)
    learner.kill()
    learner.wait()

    steps = kept[-1]["env_steps"] + 2 * 2048
    code, output = run_command(*command, f"--steps={steps}")
    assert (code, f"resuming after {kept[-1]['env_steps']:,} steps" in output) == (0, True)
    lines = lines_of(tmp_path)
    assert lines[: len(kept)] == kept
    assert [line["env_steps"] for line in lines] == list(range(2048, steps + 1, 2048))
    assert lines[-1]["wall_seconds"] > kept[-1]["wall_seconds"]
    # Both would be lower, had the weights or the optimiser started afresh.
    assert millpond.load_policy(tmp_path).encoder.parts[0].moments.count.min() >= steps
    moments = load_checkpoint(tmp_path / "checkpoint.safetensors")["algorithm"]["optimizer"]
    assert moments["moments"]["actor.0.weight"][2] >= 16 * len(lines)

    code, output = run_command(*command, f"--steps={steps}")
    assert (code, "finished already" in output, lines_of(tmp_path)) == (0, True, lines)
    assert logged(actor, "(staying) until the server stops")
    assert actor.poll() is None
    client.server.close()
    assert actor.wait(60) == 0


def test_only_a_runs_length_and_hardware_may_change(tmp_path):
    def enter(**overrides):
        config = Config.parse(sources.read("cartpole", overrides))
        with open_run_folder("learner", tmp_path, "cartpole", config):
            (tmp_path / "checkpoint.safetensors").touch()

    enter()
    enter(**{"run.steps": 7, "learners.main.device": "auto", "tables.paths.device": "cpu"})
    before = (tmp_path / "config.toml").read_text()
    with pytest.raises(ConfigError, match=r"env.id was CartPole-v1 and is now Acrobot-v1"):
        enter(**{"env.id": "Acrobot-v1"})
    with pytest.raises(ConfigError, match=r"env.kwargs.device was not set and is now 1"):
        enter(**{"env.kwargs.device": 1})
    assert (tmp_path / "config.toml").read_text() == before
