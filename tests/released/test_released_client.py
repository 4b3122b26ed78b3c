"""The released client, learner and actor work with today's server."""

import json
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from millpond import Client, PathTable, Server
from released import scenarios, steps
from released.sides import plugin_flags, variables_for
from support import eventually, lines_of, logged, run_command


@pytest.fixture
def todays_server(tmp_path):
    """Starts a server with the tables given, or else with those of steps.py. Gives its address."""
    with ExitStack() as stack:

        def start(*tables):
            tables = tables or scenarios.make_tables()
            server = Server(tables, "127.0.0.1:0", token=scenarios.TOKEN, out=tmp_path)
            return stack.enter_context(server).address

        yield start


@pytest.mark.parametrize(("side", "other"), [("released", "today"), ("today", "released")])
def test_a_command_that_runs_the_wrong_code_fails(side, other):
    variables = variables_for(side) | {"EXPECTED_CODE": other}
    code, output = run_command("presets", *plugin_flags(), variables=variables)
    assert code == 1
    assert f"expected \"{other}\" code, but found {{'{side}'}}" in output


def test_paths_come_back_with_their_advantages(released, todays_server):
    steps.check_paths(released.run(scenarios.write_and_draw, todays_server(), "paths", {}))


def test_sequences_come_back_with_their_state(released, todays_server):
    options = {"length": steps.CHUNK_LENGTH}
    steps.check_sequences(released.run(scenarios.write_and_draw, todays_server(), "paths", options))


def test_windows_come_from_every_source(released, todays_server):
    batch = released.run(scenarios.write_and_draw, todays_server(), "windows", {"size": 512})
    steps.check_windows(batch)
    assert batch["sources"] == ("ring", "event", "rare")
    assert np.bincount(batch["source"]).tolist() == [256, 128, 128]
    starts = batch["id"][:, 0]
    assert sorted(set(starts[batch["source"] == 0])) == steps.IN_THE_RING
    assert sorted(set(starts[batch["source"] == 2])) == steps.ARCHIVED


def test_priorities_order_the_top_windows_and_weight_the_draws(released, todays_server):
    top, batch = released.run(scenarios.set_priorities, todays_server())
    steps.check_windows(top)
    assert top["id"][:, 0].tolist() == [111, 110, 109, 108, 107]
    assert top["priority"].tolist() == [113, 112, 111, 110, 109]
    priorities = steps.priority_of(batch["id"][:, 0])
    total = steps.priority_of(np.array(steps.IN_THE_RING)).sum()
    assert_array_equal(batch["priority"], priorities)
    assert_allclose(batch["probability"], priorities / total, rtol=1e-5)
    assert_allclose(batch["weight"], priorities.min() / priorities, rtol=1e-5)


def test_a_watcher_sees_each_published_policy_until_the_run_ends(released, todays_server):
    seen, after_the_end = released.run(scenarios.publish_and_watch, todays_server())
    assert seen == [(1, 1, [1.5, 1.5]), (2, 2, [2.5, 2.5])]
    assert after_the_end == []


def test_credit_covers_one_batch_for_each_policy(released, todays_server):
    address = todays_server(PathTable("paths", max_lag=0))
    grants, batches, after_the_end = released.run(scenarios.act_on_credit, address)
    assert grants == [(1, 1.5, 3), (2, 2.5, 3)]
    assert batches == [([0, 1, 2, 100, 101, 102], [1]), ([3, 4, 5, 103, 104, 105], [2])]
    assert after_the_end is None


def test_the_status_counts_what_was_written(released, todays_server):
    status = released.run(scenarios.read_status, todays_server())
    paths = status["tables"]["paths"]
    windows = status["tables"]["windows"]
    assert (paths["kind"], windows["kind"]) == ("path", "window")
    assert (paths["inserted_steps"], paths["ready_steps"], paths["open_steps"]) == (24, 12, 12)
    assert (windows["fill_ratio"], windows["marked_windows"]) == (1, {"rare": 6})
    assert status["policy_versions"] == {"main": 1}
    assert (status["fleet"]["old"]["lanes"], status["fleet"]["old"]["steps"]) == (2, 24)
    # The rewards of the two episodes that ended add up to 10 and 21.
    assert (status["episodes"], status["mean_return"]) == (2, 15.5)


def test_a_snapshot_is_taken_on_request(released, todays_server, tmp_path):
    address = todays_server()
    path = Path(released.run(scenarios.take_snapshot, address))
    assert path == tmp_path / "snapshots/000001.snapshot"
    assert path.is_file()
    with Client(address, token=scenarios.TOKEN) as client:
        assert client.status()["snapshots"] == 1


def test_a_refused_chunk_raises_a_chunk_error(released, todays_server):
    address = todays_server(PathTable("paths", 4, whole_episodes=True))
    kind, message = released.run(scenarios.overfill, address)
    assert kind == "ChunkError"
    assert '"paths"' in message
    with Client(address, token=scenarios.TOKEN) as client:
        table = client.status()["tables"]["paths"]
    assert (table["inserted_steps"], table["refused_chunks"]) == (4, 1)


def test_an_unknown_table_and_a_wrong_token_are_refused(released, todays_server):
    unknown_table, wrong_token = released.run(scenarios.make_mistakes, todays_server())
    assert (unknown_table[0], wrong_token[0]) == ("MillpondError", "ConfigError")
    assert '"pathz"' in unknown_table[1]
    assert "token" in wrong_token[1]


def test_a_second_publisher_is_refused(released, todays_server):
    (kind, message), version, weight = released.run(scenarios.publish_twice, todays_server())
    assert kind == "MillpondError"
    # A released learner looks for these words, and then waits for the name instead of exiting.
    assert "has another publisher, which is still live" in message
    assert (version, weight) == (1, 0)


def test_released_learners_and_an_actor_train_against_todays_server(released, launch_on, tmp_path):
    """PPO reads the paths while a world model reads the windows."""
    config = (
        "cartpole",
        "--steps=1e9",
        "--set=tables.windows.kind=window",
        "--set=tables.windows.window=2",
        "--set=tables.windows.samples_per_insert=1",
        "--set=learners.world.algorithm=world-model",
        "--set=learners.world.hidden=[16]",
        f"--out={tmp_path}",
    )
    server = launch_on("today", "replay-server", *config, "--listen=127.0.0.1:0")
    address = logged(server, r"listening on (\S+)")
    services = [
        launch_on("released", *arguments, "--server", address)
        for arguments in (["learner", *config], ["learner", *config, "--name=world"], ["actor"])
    ]
    with Client(address) as client:

        def has_learnt():
            for process in (server, *services):
                assert process.poll() is None, process.stdout.read()
            # Random play scores about 22.
            return (client.status()["mean_return"] or 0) > 100 and lines_of(tmp_path / "world")

        eventually(has_learnt)
        client.finish()
        for process in services:
            assert process.wait(60) == 0, process.stdout.read()
        tables = client.status()["tables"]

    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["stopped_by"] == "finish"
    assert summary["env_steps"] == tables["paths"]["sampled_steps"] == 2048 * summary["updates"]
    assert tables["windows"]["priority_updates"] >= 16 * 256  # those of one update
    world_model = tmp_path / "world"
    assert scenarios.predict(world_model) == released.run(scenarios.predict, world_model)
