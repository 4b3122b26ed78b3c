"""Today's server starts from a snapshot that the released server took as it stopped."""

from contextlib import contextmanager

import pytest

from millpond import Server
from released import scenarios, steps
from support import eventually, table_status


@pytest.fixture
def keys(released, tmp_path):
    """Has the release store its snapshot in `tmp_path`. Gives the ready windows' keys, by id."""
    return released.run(scenarios.store_snapshot, tmp_path)


@contextmanager
def restored(folder, **settings):
    with (
        Server(scenarios.make_tables(), "127.0.0.1:0", out=folder, **settings) as server,
        scenarios.connect(server.address, token=None) as client,
    ):
        yield client


@pytest.mark.usefixtures("keys")
def test_open_paths_still_wait_for_their_writer_and_the_policy_is_back(tmp_path):
    with restored(tmp_path) as client:
        paths = table_status(client)
        version, weights = next(client.watch())
    assert (paths["inserted_steps"], paths["ready_steps"], paths["open_steps"]) == (24, 12, 12)
    assert (version, weights["weight"].tolist()) == (1, [1.5, 2.5])


@pytest.mark.usefixtures("keys")
def test_paths_have_their_fields_advantages_and_state(tmp_path):
    with restored(tmp_path, writer_grace_seconds=0) as client:
        eventually(lambda: table_status(client)["ready_steps"] == 24)
        steps.check_sequences(scenarios.draw(client, "paths", length=steps.CHUNK_LENGTH))


def test_windows_have_their_fields_keys_and_priorities(keys, tmp_path):
    with restored(tmp_path, writer_grace_seconds=0) as client:
        eventually(lambda: table_status(client, "windows")["ready_steps"] == 16)
        top = steps.plain(client.top_priorities("windows", 100))
    steps.check_windows(top)
    starts = top["id"][:, 0].tolist()
    assert sorted(starts) == steps.IN_THE_RING
    assert keys.items() <= dict(zip(starts, top["key"].tolist(), strict=True)).items()
    # The windows that became ready only now got the highest priority so far.
    expected = dict.fromkeys([10, 11, 110, 111], steps.priority_of(109))
    expected |= {start: steps.priority_of(start) for start in keys}
    assert dict(zip(starts, top["priority"].tolist(), strict=True)) == expected


@pytest.mark.usefixtures("keys")
def test_the_archive_has_windows_that_the_ring_has_lost(tmp_path):
    with restored(tmp_path) as client:
        batch = scenarios.draw(client, "windows", 256, shares={"rare": 1})
    steps.check_windows(batch)
    assert sorted(set(batch["id"][:, 0])) == steps.ARCHIVED
    assert {batch["sources"][source] for source in batch["source"]} == {"rare"}
