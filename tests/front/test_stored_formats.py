"""Files of every format version stay in tests/cases, and must keep opening."""

import json
import shutil

import numpy as np
import torch

from millpond import Client, PathTable, Server, WindowTable, services, sources
from millpond.config import Config
from millpond_core.manifest import read_manifest
from numbered import Numbered, stored_windows, whole_lengths
from support import ROOT, eventually, run_command, table_status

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
        Client(server.address) as client,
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
        assert client._connection.reserve_seeds(1) == 7
    assert json.loads((folder / "replay-ledger.json").read_text())["epoch"] == 101


def test_a_format_1_manifest_names_its_environment():
    environment = read_manifest(ROOT / "tests/cases/server-format-1")
    assert (environment.id, environment.lanes) == ("CartPole-v1", 64)
