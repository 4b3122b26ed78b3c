"""Snapshots that are opened with no server, or by a server whose tables have changed."""

import shutil

import numpy as np
import pytest

from millpond import Client, ConfigError, MillpondError, Scorer, Server, WindowTable, open_snapshot
from numbered import Numbered
from support import ROOT, chunk, lane

FORMAT_1 = ROOT / "tests/cases/server-format-1"
FORMAT_2 = ROOT / "tests/cases/server-format-2"


def served(folder, *tables, **settings):
    return Server(tables, "127.0.0.1:0", out=folder, **settings)


def ids_of(table):
    return [each["id"].tolist() for each in table.episodes()]


def test_a_format_1_snapshot_opens_with_no_config_and_is_left_as_it_is():
    before = sorted(FORMAT_1.rglob("*"))
    tables = open_snapshot(FORMAT_1)
    assert sorted(FORMAT_1.rglob("*")) == before
    ids = Numbered(2).ids(0, 50)
    episodes = list(tables["windows"].episodes())
    assert np.array_equal(
        np.sort(np.concatenate([e["id"] for e in episodes])), np.sort(ids[10:].ravel())
    )
    assert all(e.info.first.tolist() == [1] + [0] * (len(e["id"]) - 1) for e in episodes)
    batch = tables["windows"].sample(8)
    assert (batch.info.version.unique().tolist(), 2 in batch.info.source) == ([-1], True)
    assert np.array_equal(np.sort(tables["paths"].sample()["id"]), np.sort(ids.ravel()))


@pytest.mark.parametrize(("capacity", "first_step"), [(30, 35), (500, 10)])
def test_a_format_1_snapshot_fits_another_capacity(capacity, first_step, tmp_path):
    table = WindowTable("windows", capacity, window=3, scorer="events", archive_capacity=4)
    served(shutil.copytree(FORMAT_1, tmp_path / "run"), table, drop_tables=["paths"]).close()
    held = np.concatenate(ids_of(table))
    assert np.array_equal(np.sort(held), np.sort(Numbered(2).ids(0, 50)[first_step:].ravel()))


def test_a_format_2_snapshot_has_its_state_versions_priorities_and_latents():
    """Of two chunks of three steps, whose writer was still there. An episode ends on step 3."""
    batch = open_snapshot(FORMAT_2)["windows"].top_priorities(9)
    assert batch.info.priority.tolist() == [50, 40, 10]
    assert batch["id"].tolist() == [[0, 4, 5], [2, 3, 4], [0, 0, 1]]
    assert batch["latent"].tolist() == [[0, 0, 0], [0, 0, 0], [0, 7, 8]]
    assert batch.info.version.tolist() == [[-1, 2, 2], [1, 2, 2], [-1, 1, 1]]
    assert batch.info.first.tolist() == [[0, 1, 0], [0, 0, 1], [0, 1, 0]]
    assert batch.info.state["h"].tolist() == [0, 2.5, 1.5]


def test_latents_that_are_written_back_are_in_every_window_and_survive_a_restart(tmp_path):
    with served(tmp_path, WindowTable("w", 50, window=3)) as s, Client(s.address) as client:
        with client.writer("w") as writer:
            writer.write(chunk(5, latent=np.zeros((5, 1), np.float32)))
        keys = client.top_priorities("w", 5).info.key.sort().values
        client.sample("w", 1).update_fields(keys[1:2], {"latent": np.float32([[1, 2, 3]])})
    with served(tmp_path, WindowTable("w", 9, window=3)) as s, Client(s.address) as client:
        batch = client.top_priorities("w", 5)
    found = batch["latent"][batch["id"][:, 0].argsort()].tolist()
    assert found == [[0, 1, 2], [1, 2, 3], [2, 3, 0], [3, 0, 0], [0, 0, 0]]


def test_a_server_starts_without_a_table_only_when_told_to(tmp_path):
    with served(tmp_path, WindowTable("a", 9), WindowTable("b", 9)) as server:
        client = Client(server.address, reconnect_timeout=0)
        client.writer(["a", "b"]).write(chunk(2))
    client.__exit__(Exception, None, None)
    with pytest.raises(ConfigError, match=r'set server.drop_tables = \["b"\]'):
        served(tmp_path, WindowTable("a", 9))
    with pytest.raises(ConfigError, match="which this server has too"):
        served(tmp_path, WindowTable("a", 9), WindowTable("b", 9), drop_tables=["b"])
    served(tmp_path, WindowTable("a", 9), drop_tables=["b"]).close()
    assert {name: ids_of(each) for name, each in open_snapshot(tmp_path).items()} == {"a": [[0, 1]]}


def test_where_windows_start_cannot_change_between_servers(tmp_path):
    table = WindowTable("windows", 80, window=3, stride=2, scorer="events", archive_capacity=4)
    with pytest.raises(ConfigError, match="stride was 1 and is now 2"):
        served(shutil.copytree(FORMAT_1, tmp_path / "run"), table, drop_tables=["paths"])


def test_the_archives_of_a_users_scorer_open_without_its_code(tmp_path):
    class Ends(Scorer):
        marks = ("end",)

        def score(self, windows):
            return windows["reward"][:, 0], {"end": windows["terminated"][:, 0]}

    table = WindowTable("w", 3, scorer=Ends(), keep_prob=1, samples_per_insert=1, min_size=3)
    table.write(chunk(2, terminated=lane(0, 1)))
    table.write(chunk(3, start=2))
    served(tmp_path, table).close()
    assert open_snapshot(tmp_path)["w"].sample(50, shares={"end": 1})["id"].unique().tolist() == [1]


def test_what_is_no_sound_snapshot_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="has no snapshot"):
        open_snapshot(tmp_path)
    with pytest.raises(ConfigError, match="No such file"):
        open_snapshot(tmp_path / "nothing")
    (tmp_path / "cut").write_bytes(next(FORMAT_1.glob("snapshots/*")).read_bytes()[:-9])
    with pytest.raises(MillpondError, match="cut short"):
        open_snapshot(tmp_path / "cut")
