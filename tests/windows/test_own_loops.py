"""What a user's own loop asks of window tables, in-process and through a server."""

import pickle
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import grpc
import numpy as np
import pytest
import torch

from millpond import (
    ChunkError,
    Client,
    ConfigError,
    Field,
    MillpondError,
    PathTable,
    Server,
    WindowTable,
)
from millpond_core.client.frameworks import dump_weights
from millpond_core.proto import replay_pb2 as pb
from millpond_core.proto.replay_pb2_grpc import ReplayStub
from support import chunk, eventually, lane, scrape, table_status


def step(number, **fields):
    return {"id": number, "reward": 1, "terminated": False, "truncated": False} | fields


def windows(name="w", capacity=100, **settings):
    return WindowTable(name, capacity, device="cpu", **settings)


@pytest.fixture(params=["in-process", "served"])
def ends(request, serve):
    """Gives a table's writing end, a way to draw one batch, and what has its other calls."""

    class Served:
        def __init__(self, table):
            self.client = client = serve(table)
            self.writer = client.writer(table.name, chunk_length=4)
            for name in ("episodes", "clear", "describe"):
                setattr(self, name, self._after_a_flush(getattr(client, name), table.name))
            self._name = table.name

        def _after_a_flush(self, call, name):
            return lambda **options: (self.writer.flush(), call(name, **options))[1]

        def sample(self, size, **options):
            with self.client.sample(self._name, size, timeout=2, prefetch=1, **options) as batches:
                return next(batches)

        def update_fields(self, keys, columns):
            with self.client.sample(self._name, 1) as batches:
                return batches.update_fields(keys, columns)

    def make(table):
        if request.param == "in-process":
            return table, table
        served = Served(table)
        return served.writer, served

    return make


# Single steps


def test_single_steps_make_windows_with_their_priorities_and_versions(ends):
    writer, table = ends(windows(window=2, alpha=1, min_size=3))
    for n in range(3):
        obs = {"position": np.full(2, n, np.float32)}
        writer.add(step(n, obs=obs, terminated=n == 2), priority=5 * (n == 1), version=7)
    batch = table.sample(3)
    assert batch["obs"]["position"].tolist() == [[[1, 1], [2, 2]]] * 3
    assert (batch.info.priority.tolist(), batch.info.version[0].tolist()) == ([5] * 3, [7, 7])


def test_appended_steps_have_the_advantages_of_their_chunk(ends):
    writer, table = ends(PathTable("p", gamma=1, lam=1, device="cpu"))
    for n in range(3):
        writer.add(step(n, value=0, next_value=0))
    assert table.sample(3).info.advantage.tolist() == [3, 2, 1]


def test_appended_steps_keep_the_state_of_each_chunks_first(ends):
    writer, table = ends(windows(window=2, stride="chunk", min_size=3))
    options = {"chunk_length": 4} if writer is table else {}
    for n in range(10):
        writer.add(step(n), state={"h": np.float32(n)}, **options)
    batch = table.sample(60)
    assert set(batch["id"][:, 0].tolist()) == {0, 4, 8}
    assert batch.info.state["h"].tolist() == batch["id"][:, 0].tolist()


def test_a_loop_in_one_thread_does_not_wait_for_its_own_steps(serve):
    client = serve(windows(samples_per_insert=2, min_size=5))
    with (
        Client(client.server.address) as other,
        other.writer("w") as writer,
        client.sample("w", 2, timeout=5) as batches,
    ):
        for n in range(70):
            writer.add(step(n))
            if n >= 5:
                assert next(batches)["id"].max() <= n


def test_a_loop_may_add_a_few_steps_before_its_first_draw_sets_the_tolerance():
    table = windows(samples_per_insert=4, min_size=5)
    for n in range(60):
        table.add(step(n))
        if n >= 5 and n % 4 == 3:
            table.sample(16)
    assert len(table) == 60
    with pytest.raises(TimeoutError, match="at samples_per_insert = 4 they are 20 draws behind"):
        [table.add(step(n)) for n in range(60)]


def test_mixing_add_and_append_up_is_refused_with_the_other_call(ends):
    writer, _ = ends(windows())
    with pytest.raises(ChunkError, match="one value for `add`"):
        writer.append(step(0))
    with pytest.raises(ChunkError, match=r"\[lanes\] for `append`"):
        writer.add(step([0, 1], terminated=[False, False]))


def test_an_appended_step_that_finds_no_room_is_not_kept():
    table = PathTable("p", 4, device="cpu")
    for n in range(5):
        table.add(step(n, value=0, next_value=0), chunk_length=2)
    with pytest.raises(TimeoutError):
        table.add(step(5, value=0, next_value=0), chunk_length=2)
    assert table.sample(4)["id"].tolist() == [0, 1, 2, 3]
    table.add(step(5, value=0, next_value=0), chunk_length=2)
    assert table.sample()["id"].tolist() == [4, 5]


def test_priorities_for_a_path_table_alone_are_refused(ends):
    writer, _ = ends(PathTable("p", device="cpu"))
    with pytest.raises(ChunkError, match="no priorities"):
        writer.write(chunk(1), priority=[[1]])


# Fields


@pytest.mark.parametrize("width", [3, 255])
def test_a_window_table_takes_vectors_of_rewards_and_a_lone_value(ends, width):
    writer, table = ends(windows(window=2))
    columns = chunk(2, values=False, reward=np.ones((2, 1, width)), value=lane(1, 2))
    writer.write(columns)
    batch = table.sample(1)
    assert (batch["reward"].dtype, batch["reward"].sum()) == (torch.float32, 2 * width)
    columns["reward"][1, 0, 2] = np.nan
    with pytest.raises(ChunkError, match="at step 1 of lane 0 is nan"):
        writer.write(columns)


def test_a_path_table_on_the_same_stream_still_refuses_them(serve):
    client = serve(windows(), PathTable("p", device="cpu"))
    with pytest.raises(ChunkError, match='one number a step.*"p" computes advantages'):
        client.writer(["w", "p"]).write(chunk(2, reward=np.ones((2, 1, 3))))
    assert table_status(client, "w")["inserted_steps"] == 0


def test_a_declared_state_that_would_not_be_kept_is_warned_of(caplog):
    spec = {"terminated": Field("bool"), "truncated": Field("bool")}
    windows(spec=spec, state_spec=Field("float32", [2]), stride="chunk")
    assert not caplog.text
    windows(spec=spec, state_spec=Field("float32", [2]))
    assert 'set stride = "chunk"' in caplog.text


# Editing and reading


def test_a_write_to_a_window_that_has_gone_changes_nothing(ends):
    writer, table = ends(windows(capacity=4, window=2))
    writer.write(chunk(2))
    key = table.sample(1).info.key
    assert table.update_fields(key, {"id": [[8, 9]], "reward": [[2.5, 3.5]]}) == 0
    assert [(e["id"].tolist(), e["reward"].sum()) for e in table.episodes()] == [([8, 9], 6)]
    writer.write(chunk(4, start=2))
    assert [each["id"].tolist() for each in table.episodes()] == [[2, 3, 4, 5]]
    assert table.update_fields(key, {"id": [[0, 0]]}) == 1
    assert [each["id"].tolist() for each in table.episodes()] == [[2, 3, 4, 5]]


@pytest.mark.parametrize(
    ("columns", "reason"),
    [
        ({"idd": [[1, 2]]}, 'no field "idd"; did you mean "id"'),
        ({"id": [[1, 2, 3]]}, r"must be int64\[1, 2\]"),
        ({"id": [[1.0, 2.0]]}, "not float64"),
        ({"id": [[1, 2]], "terminated": [[True, True]]}, "cannot be overwritten"),
        ({"id": [[1, 2]], "reward": [[1, np.inf]]}, "finite"),
        ({"id": [[1, 2], [3, 4]]}, "a window for each of 1 keys"),
    ],
)
def test_a_wrong_update_is_refused_whole(ends, columns, reason):
    writer, table = ends(windows(window=2))
    writer.write(chunk(2))
    with pytest.raises(MillpondError, match=reason):
        table.update_fields(table.sample(1).info.key, columns)
    assert table.sample(1)["id"].tolist() == [[0, 1]]


def test_updates_of_many_megabytes_arrive_and_are_counted(serve):
    client = serve(windows(window=2))
    with client.writer("w") as writer:
        writer.write(chunk(2, terminated=lane(0, 1), latent=np.zeros((2, 1, 1 << 20), np.float32)))
    key = client.top_priorities("w", 2, fields="id").info.key.min()[None]
    latent = torch.rand(2, 2, 1 << 20)
    with client.sample("w", 1, fields="id") as batches:
        assert batches.update_fields(torch.cat([key, key + 50]), {"latent": latent}) == 1
    (episode,) = client.episodes("w")
    assert np.array_equal(episode["latent"], latent[0])
    metrics = scrape(client.server.metrics_address)
    counts = [metrics[f"millpond_table_{n}field_updates_total", "w"] for n in ("", "stale_")]
    assert counts == [2, 1]


def test_an_episode_is_split_where_its_steps_are_overwritten_while_it_is_read():
    table = windows(capacity=8, compress=None)
    wide = np.zeros((4, 2, 1 << 20), np.uint8)  # A piece holds three such steps.
    table.write(chunk(4, 2, obs=wide, terminated=np.array([[1, 0], [0, 0], [0, 0], [0, 0]])))
    episodes = table.episodes()
    assert next(episodes)["id"].tolist() == [0]
    table.write(chunk(3, 2, start=8, obs=wide[:3]))
    assert [each["id"].tolist() for each in episodes] == [[1, 3], [7], [6]]


def test_a_cleared_table_waits_for_min_size_again_and_forgets_its_keys(ends):
    writer, table = ends(windows(min_size=3, samples_per_insert=1))
    writer.write(chunk(6))
    old = table.sample(2).info.key
    table.clear()
    assert list(table.episodes()) == []
    writer.write(chunk(2, start=10))
    with pytest.raises(TimeoutError, match="min_size = 3 windows, and has had 2"):
        table.sample(1)
    writer.write(chunk(1, start=12))
    assert table.sample(2)["id"].min() >= 10
    assert table.update_fields(old, {"id": [[0], [0]]}) == 2


def test_a_cleared_path_table_takes_back_what_was_sent_ahead(serve):
    client = serve()
    with client.writer("paths") as writer, client.sample("paths", 2, timeout=5) as batches:
        writer.write(chunk(6))
        eventually(lambda: table_status(client)["prefetched_steps"] == 4)
        client.clear("paths")
        writer.write(chunk(2, start=10))
        assert next(batches)["id"].tolist() == [10, 11]
    assert table_status(client)["dropped_steps"]["cleared"] == 6
    with pytest.raises(ConfigError, match="keeps no episodes"):
        next(client.episodes("paths"))


def test_a_table_describes_itself(ends):
    writer, table = ends(windows(window=3, stride="chunk"))
    assert table.describe()["spec"] is None
    writer.write(chunk(1, obs={"image": np.zeros((1, 1, 4), np.uint8)}), state=np.zeros((1, 2)))
    found = table.describe()
    assert (found["settings"]["window"], found["settings"]["samples_per_insert"]) == (3, None)
    assert found["spec"]["obs"] == {"image": Field("uint8", [4])}
    assert found["state_spec"] == Field("float64", [2])


# Several tables


@pytest.fixture
def two_tables(serve):
    client = serve(windows("demos", alpha=1), windows("online", alpha=1), windows("long", window=2))
    with client.writer("demos") as demos, client.writer(["online", "long"]) as online:
        demos.write(chunk(4, values=False, obs=np.ones((4, 1), np.float32)))
        online.write(chunk(4, start=100, obs=np.ones((4, 1)), ticks=lane(2, 2, 2, 2)))
    return client


def test_a_batch_has_each_tables_share_and_the_fields_of_all(two_tables):
    with two_tables.sample({"demos": 0.3, "long": 0, "online": 0.7}, 10) as batches:
        batch = next(batches)
    assert [batch.info.tables[n] for n in batch.info.table] == ["demos"] * 3 + ["online"] * 7
    assert (batch["id"][:, 0] >= 100).tolist() == [False] * 3 + [True] * 7
    assert (batch["ticks"][:, 0].tolist(), "value" in batch) == ([1] * 3 + [2] * 7, False)
    assert batch["obs"].dtype == torch.float64


def test_one_tables_keys_are_stale_in_another(two_tables):
    keys = two_tables.top_priorities("demos", 4).info.key
    assert two_tables.sample("online", 1).update_fields(keys, {"reward": np.ones((4, 1))}) == 4


def test_updates_find_their_way_back_to_each_table(two_tables):
    with two_tables.sample({"demos": 0.5, "online": 0.5}, 200) as batches:
        batch = next(batches)
        batches.update_priorities(batch.info.key, batch["id"][:, 0] + 1)
        assert batches.update_fields(batch.info.key, {"reward": -batch["id"]}) == 0
    for name, best in (("demos", 3), ("online", 103)):
        top = two_tables.top_priorities(name, 1)
        assert (top.info.priority.item(), top["reward"].item()) == (best + 1, -best)


@pytest.mark.parametrize(
    ("shares", "reason"),
    [
        ({"demos": 0.5, "online": 0.6}, "add up to 1"),
        ({"demos": 0.01, "online": 0.99}, 'gives table "demos" none'),
        ({"demos": 0.5, "onlin": 0.5}, 'did you mean "online"'),
        ({"demos": 0.5, "long": 0.5}, "windows of one length"),
    ],
)
def test_tables_that_cannot_share_a_batch_are_refused(two_tables, shares, reason):
    with pytest.raises(ConfigError, match=reason):
        next(two_tables.sample(shares, 10))


# The client


def test_a_client_goes_to_a_worker_process_with_its_token():
    with (
        Server([windows()], "127.0.0.1:0", token="x" * 32) as server,
        Client(server.address, token="x" * 32, framework="numpy") as client,
    ):
        with pickle.loads(pickle.dumps(client)) as copy:
            assert copy.status()["actors"] == 0
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            assert pool.submit(Client.describe, client, "w").result()["settings"]["window"] == 1


def test_a_watch_that_times_out_can_be_asked_again(serve):
    client = serve()
    versions = client.watch(timeout=0.05)
    for number in (1, 2):
        with pytest.raises(TimeoutError, match='policy "main" within 0.05 s'):
            next(versions)
        client.publish({"w": torch.ones(1)})
        assert eventually(lambda: _polled(versions)).version == number
    assert next(client.watch(timeout=0)).version == 2
    client.finish()
    assert eventually(lambda: _polled(versions)) == "ended"


def _polled(versions):
    try:
        return next(versions, "ended")
    except TimeoutError:
        return None


def test_numpy_and_torch_clients_share_weights_and_batches(serve):
    client = serve(windows())
    tied = torch.arange(6.0).reshape(2, 3)
    client.publish({"a": tied, "b": tied.detach(), "t": tied.T, "h": tied.bfloat16()})
    with Client(client.server.address, framework="numpy") as light:
        weights = next(light.watch()).weights
        assert {name: each.tolist() for name, each in weights.items()} == {
            name: (tied.T if name == "t" else tied).tolist() for name in "abth"
        }
        light.publish({"a": weights["a"].T, "n": np.int64(3)}, name="other")
        with light.writer("w") as writer:
            writer.add(step(1, obs=torch.ones(2, dtype=torch.bfloat16)))
        batch = next(light.sample("w", 1))
    assert (batch["obs"].dtype, batch.info.key.dtype) == (np.float32, np.int64)
    back = next(client.watch("other")).weights
    assert (back["a"].tolist(), back["n"].tolist()) == (tied.T.tolist(), 3)


@pytest.mark.parametrize("ones", [torch.ones, np.ones])
def test_tied_weights_travel_once(ones, serve):
    embedding = ones(100_000)
    weights = {"embedding": embedding, "head": embedding[:], "half": embedding[:50_000]}
    assert len(dump_weights(weights)) < 1.51 * embedding.nbytes
    client = serve()
    client.publish(weights)
    received = next(client.watch()).weights
    assert {name: int(each.sum()) for name, each in received.items()} == {
        name: len(each) for name, each in weights.items()
    }


@pytest.mark.parametrize("uncompressed", [False, True])
def test_a_sampler_may_decline_compression(serve, uncompressed):
    client = serve(windows())
    with client.writer("w") as writer:
        writer.write(chunk(1, obs=np.ones((1, 1, 4096), np.uint8)))
    assert next(client.sample("w", 1, compress=not uncompressed))["obs"].sum() == 4096

    def requests():
        yield pb.SampleRequest(
            open={"protocol": 2, "table": "w", "size": 1, "uncompressed": uncompressed}
        )
        time.sleep(1)

    with grpc.insecure_channel(client.server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        answers = ReplayStub(channel).Sample(requests())
        fields = next(each for each in answers if each.HasField("batch")).batch.envelope.fields
    assert any(each.blocks for each in fields) != uncompressed
