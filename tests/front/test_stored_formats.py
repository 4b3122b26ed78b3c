"""Files of every format version stay in tests/cases, and must keep opening."""

import json
import shutil

from millpond import WindowTable, services, sources
from millpond.config import Config
from support import ROOT, run_command

RUN = ROOT / "tests/cases/run-format-1"


def test_a_format_1_config_keeps_its_meaning():
    config = Config.parse(sources.read(RUN / "config.toml"))
    assert (config.policy.hidden, config.run.until_return) == ((8,), None)
    assert config.learners["main"].learning_rate == 0.01


def test_a_format_1_policy_still_balances_the_pole():
    assert services.evaluate(RUN, episodes=5, seed=0, deterministic=True)["mean_return"] > 400


def test_a_format_1_checkpoint_is_resumed(tmp_path, serve, launch):
    run = shutil.copytree(ROOT / "tests/cases/resumable-format-1", tmp_path / "run")
    before = (run / "metrics.jsonl").read_text().splitlines()
    steps = json.loads(before[-1])["env_steps"]
    joining = (
        "--server",
        serve(WindowTable("windows", 5000, window=2, samples_per_insert=1)).server.address,
    )
    launch("actor", *joining)
    code, output = run_command(
        "learner", run / "config.toml", "--steps=1500", "--out", run, *joining
    )
    assert (code, f"resuming after {steps:,} steps" in output) == (0, True), output
    after = (run / "metrics.jsonl").read_text().splitlines()
    assert after[: len(before)] == before
    assert steps <= json.loads(after[len(before)])["env_steps"] < 1500
    assert json.loads(after[-1])["env_steps"] >= 1500
