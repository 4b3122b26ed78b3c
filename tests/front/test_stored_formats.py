"""Files of every format version stay in tests/cases, and must keep opening."""

import json
import shutil

import numpy as np
import pytest
import torch

from millpond import PathTable, Server, WindowTable, load_policy, train
from millpond.config import sources
from millpond.config.config import Config
from millpond.launch import evaluation
from millpond_core.client.run import RunClient
from millpond_core.data.tree import map_tree
from millpond_core.policies.file import save_policy
from millpond_core.system.plugins import load_plugins
from millpond_core.system.run_info import read_environment
from millpond_learner.checkpoint import load_newest_checkpoint
from numbered import Numbered, stored_windows, whole_lengths
from support import ROOT, eventually, lines_of, run_command, table_status

STORED_RUNS = ROOT / "tests/plugins/stored_runs.py"

RUN = ROOT / "tests/cases/run-format-1"


def test_a_format_1_config_keeps_its_meaning():
    config = Config.parse(sources.read(RUN / "config.toml"))
    assert (config.policy.hidden, config.run.until_return) == ((8,), None)
    assert config.learners["main"].learning_rate == 0.01


def test_a_format_1_policy_still_balances_the_pole():
    assert evaluation.evaluate(RUN, episodes=5, seed=0, deterministic=True)["mean_return"] > 400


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


def test_a_format_1_snapshot_and_ledger_are_restored(tmp_path):
    """Of 50 steps a lane of `Numbered(2, width=100)`, whose writer was still there."""
    folder = shutil.copytree(ROOT / "tests/cases/server-format-1", tmp_path / "run")
    tables = [
        WindowTable("windows", 80, window=3, alpha=1, scorer="events", archive_capacity=4),
        PathTable("paths", gamma=1, lam=1, whole_episodes=True),
    ]
    ids = Numbered(2).ids(0, 50)
    with (
        Server(tables, "127.0.0.1:0", out=folder, writer_grace_seconds=0) as server,
        RunClient(server.address) as client,
    ):
        eventually(lambda: table_status(client)["ready_steps"] == 100)
        starts, lengths, _ = stored_windows(client)
        assert np.array_equal(starts, np.sort(ids[10:].ravel()))
        assert np.array_equal(lengths, whole_lengths(starts, 3, last=49))
        top = client.top_priorities("windows", 80)
        # One was given 5, and the four that have only now become ready got the highest so far.
        assert set(top["id"][top.info.priority == 5, 0].tolist()) == {20, *ids[48:].flat}
        assert table_status(client, "windows")["archive_fill_ratio"] == {"rare": 1}
        paths = next(client.sample("paths"))
        assert np.array_equal(np.sort(paths["id"]), np.sort(ids.ravel()))
        assert np.array_equal(paths.info.returns, whole_lengths(paths["id"].numpy(), 99, last=49))
        assert next(client.watch()) == (1, {"w": torch.ones(1)})
        assert client.reserve_seeds(1) == 7
    assert json.loads((folder / "replay-ledger.json").read_text())["epoch"] == 101


def test_a_format_1_manifest_names_its_environment():
    environment = read_environment(ROOT / "tests/cases/server-format-1")
    assert (environment.id, environment.lanes) == ("CartPole-v1", 64)


RULES = [
    pytest.param(
        ROOT / f"tests/cases/rules-format-{version}" / name, version, id=f"{name}-{version}"
    )
    for version in (1, 2)
    for name in ("thermostat", "clipped", "two-faced")
]


@pytest.mark.parametrize(("run", "version"), RULES)
def test_a_saved_policy_acts_as_it_did_under_the_rules_of_its_version(run, version, tmp_path):
    """acts.json has what the code that wrote each policy got from it."""
    load_plugins([STORED_RUNS])
    acts = json.loads((run / "acts.json").read_text())
    save_policy(load_policy(run), tmp_path / "again.safetensors")
    for policy in map(load_policy, (run, tmp_path / "again.safetensors")):
        assert policy.settings.compat_version == version
        obs = map_tree(torch.tensor, acts["obs"])
        action, fields, _ = policy.act(obs, {}, deterministic=True)
        value = fields["value"] if "value" in fields else policy.q_values(obs)
        expected = torch.tensor(acts["action"]), torch.tensor(acts["value"])
        torch.testing.assert_close((action, value), expected, rtol=1e-5, atol=1e-6)
    assert evaluation.evaluate(run, episodes=2, seed=0, deterministic=True)["mean_return"] == 15


@pytest.mark.learning
@pytest.mark.parametrize(("run", "version"), RULES)
def test_a_run_is_resumed_under_its_own_rules_by_a_config_that_names_none(run, version, tmp_path):
    folder = shutil.copytree(run, tmp_path / "run")
    sections = sources.read(run / "config.toml")
    del sections["format"]
    sections["policy"].pop("compat_version", None)
    before = load_policy(run).state_dict()
    for steps in (96, 160):
        summary = train(sections, steps=steps, out=folder, plugins=[STORED_RUNS], progress=False)
        assert summary["env_steps"] >= steps
        policy = load_policy(folder)
        assert policy.settings.compat_version == version
        assert map_tree(np.shape, policy.state_dict()) == map_tree(np.shape, before)
    assert lines_of(folder)[: len(lines_of(run))] == lines_of(run)
    assert "rebuilding" not in (folder / "logs/actor-0.log").read_text()


def test_a_format_3_policy_and_checkpoint_hold_the_same_weights():
    """Format 3 is the first with checksums."""
    run = ROOT / "tests/cases/checksummed-format-3"
    checkpoint = load_newest_checkpoint(run)
    assert checkpoint["report"]["latest"]["env_steps"] == 64
    torch.testing.assert_close(load_policy(run).state_dict(), checkpoint["policy"], rtol=0, atol=0)


def test_a_new_run_from_an_old_config_gets_todays_rules():
    config = Config.parse(sources.read(ROOT / "tests/cases/rules-format-1/thermostat/config.toml"))
    assert config.policy.compat_version == 2
