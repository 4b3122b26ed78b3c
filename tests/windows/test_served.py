"""Window tables behind a real server."""

import json
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
import numpy as np
import pytest

from millpond import (
    Client,
    ConfigError,
    MillpondError,
    PathTable,
    RunFinishedError,
    Server,
    WindowTable,
)
from millpond_core.proto import replay_pb2 as pb
from millpond_core.proto.replay_pb2_grpc import ReplayStub
from support import WEIGHTS, chunk, eventually, scrape, table_status


def fill(client, columns, tables="w"):
    with client.writer(tables) as writer:
        writer.write(columns)


def test_one_stream_feeds_both_kinds_and_priorities_come_back(serve):
    client = serve(PathTable("paths"), WindowTable("w", 1000, window=16, alpha=0.6))
    fill(client, chunk(32, 4), ["paths", "w"])
    assert next(client.sample("paths", 128)).info.advantage.shape == (128,)
    with client.sample("w", size=256, fields="id") as batches:
        batch = next(batches)
        assert (batch["id"].shape, batch.info.mask.shape) == ((256, 16), (256, 16))
        batches.update_priorities(batch.info.key, batch["id"][:, 0] + 2)
    before, top = table_status(client, "w"), client.top_priorities("w", 3)
    assert top["id"][:, 0].tolist() == batch["id"][:, 0].unique().tolist()[:-4:-1]
    assert top.info.priority.equal(top["id"][:, 0].float() + 2)
    assert table_status(client, "w")["served_windows"] == before["served_windows"] == {"ring": 256}


def test_metrics_show_fills_sources_stale_updates_and_waits(serve):
    table = WindowTable("w", 8, scorer="events", keep_prob=1, archive_capacity=100, min_size=2)
    client = serve(table)
    assert len(client.top_priorities("w", 5).info.key) == 0
    with client.sample("w", 8) as batches:
        fill(client, chunk(4))
        batch = next(batches)
        assert scrape(client.server.metrics_address)["millpond_table_fill_ratio", "w"] == 0.5
        fill(client, chunk(8))
        batches.update_priorities(batch.info.key, np.ones(8))
    metrics = scrape(client.server.metrics_address)
    expected = {
        ("millpond_table_fill_ratio", "w"): 1,
        ("millpond_table_archive_fill_ratio", "rare", "w"): 0.12,
        ("millpond_table_marked_windows_total", "rare", "w"): 12,
        ("millpond_table_served_windows_total", "ring", "w"): 4,
        ("millpond_table_served_windows_total", "event", "w"): 2,
        ("millpond_table_served_windows_total", "rare", "w"): 2,
        ("millpond_table_sampled_steps_total", "w"): 8,
        ("millpond_table_stale_updates_total", "w"): 8,
        ("millpond_table_limiter_waits_total", "samplers", "w"): 1,
    }
    assert {key: metrics[key] for key in expected} == expected


def test_4096_lanes_are_appended_a_step_at_a_time_and_need_no_reward(serve):
    client = serve(WindowTable("w", 100_000, window=8))
    with client.writer("w", chunk_length=1) as writer:
        for t in range(12):
            flags = {"terminated": np.zeros(4096, bool), "truncated": np.full(4096, t == 11)}
            writer.append({"t": np.full(4096, t), "lane": np.arange(4096), **flags})
    batch = next(client.sample("w", 512))
    assert batch.info.mask.sum(1).equal((12 - batch["t"][:, 0]).clamp(max=8))
    assert batch["lane"].equal(batch["lane"][:, :1] * batch.info.mask)
    assert (table_status(client, "w")["ready_steps"], client.status()["episodes"]) == (49_152, 4096)


@pytest.mark.parametrize("takes_credit", [True, False])
@pytest.mark.parametrize("tolerance", [16, 100, None])
def test_the_limiter_holds_both_sides_in_step_whatever_the_chunk(takes_credit, tolerance, serve):
    client = serve(WindowTable("w", 500, min_size=50, samples_per_insert=4, tolerance=tolerance))
    client.publish(WEIGHTS)

    def write():
        with suppress(RunFinishedError), client.writer("w", lanes=4, chunk_length=10) as writer:
            while not takes_credit or writer.next_policy():
                writer.write(chunk(10, 4))

    with ThreadPoolExecutor(2) as pool:
        running = [pool.submit(write) for _ in range(2)]
        try:
            batches = client.sample("w", 32, timeout=30)
            for taken in range(32, 32 * 60, 32):
                next(batches)
                owed = 4 * (table_status(client, "w")["inserted_steps"] - 50) - taken
                slack = tolerance or 32  # and above, one chunk and two batches sent ahead
                assert -slack <= owed <= slack + 4 * 40 + 2 * 32
        finally:
            client.finish()
    assert [each.result() for each in running] == [None, None]
    assert table_status(client, "w")["limiter_waits"]["writers"] > 0
    assert len(list(batches)) <= 2


def test_a_wait_names_the_limiter_and_unused_batches_are_not_charged(serve):
    client = serve(WindowTable("w", 100, min_size=10, samples_per_insert=1, tolerance=4))
    fill(client, chunk(9))
    with client.sample("w", 4, timeout=0.1) as batches:
        with pytest.raises(TimeoutError, match="min_size = 10 windows, and has had 9"):
            next(batches)
        fill(client, chunk(5))
    batches = client.sample("w", 8, timeout=0.5)
    next(batches)
    with pytest.raises(TimeoutError, match="samples_per_insert = 1"):
        next(batches)
    assert "samples_per_insert" in table_status(client, "w")["waiting_for"]


def test_only_the_path_table_holds_back_a_stream_that_feeds_both(serve):
    windows = WindowTable("w", 1000, min_size=100, samples_per_insert=1, tolerance=4)
    client = serve(PathTable("paths", max_lag=0), windows)
    paths, starved = client.sample("paths", 16, timeout=30), client.sample("w", 8, timeout=0.01)
    with client.writer(["paths", "w"], lanes=2, chunk_length=8, timeout=30) as writer:
        for update in range(30):  # first below min_size, and then far ahead of the sampler
            client.publish(WEIGHTS)
            writer.next_policy()
            writer.write(chunk(writer.credit, 2))
            next(paths)
            if update == 3:
                with pytest.raises(TimeoutError, match="min_size"):
                    next(starved)
    assert table_status(client, "w")["inserted_steps"] == 480


def test_a_chunk_that_one_table_refuses_is_in_neither(serve):
    client = serve(PathTable("paths"), WindowTable("w", 10**12))
    with pytest.raises(MillpondError, match="needs .* bytes"):
        fill(client, chunk(4), ["paths", "w"])
    assert table_status(client)["inserted_steps"] == 0


@pytest.mark.parametrize(
    ("table", "options", "reason"),
    [
        ("w", {"size": 33}, "raise the tolerance to 16.5"),
        ("w", {"size": 8, "shares": {"event": 0.6, "rare": 0.6}}, "add up to 1.2"),
        ("w", {"size": 8, "shares": {"rare": float("nan")}}, "from 0 to 1"),
        ("w", {"size": 8, "beta": -1}, "beta must be"),
        ("w", {}, "give their number as size"),
        ("w", {"size": 8, "length": 2}, "no length"),
        ("free", {"size": 2**31}, "server.max_batch_size"),
        ("paths", {"size": 8, "shares": {}}, "shares and beta are for windows"),
    ],
)
def test_a_wrong_request_is_refused_with_the_reason(table, options, reason, serve):
    limited = WindowTable("w", 100, samples_per_insert=1, tolerance=16, scorer="events")
    client = serve(limited, WindowTable("free", 100), PathTable("paths"))
    fill(client, chunk(4), "free")
    with pytest.raises(MillpondError, match=reason):
        client.sample(table, **options)


def test_bad_priorities_are_refused_by_the_client_and_by_the_server(serve):
    client = serve(WindowTable("w", 100), PathTable("paths"))
    fill(client, chunk(4))
    with pytest.raises(MillpondError, match="have no priorities"):
        client.sample("paths", 4).update_priorities([0], [1])
    with pytest.raises(MillpondError, match="have no priorities"):
        client.top_priorities("paths", 4)
    batches = client.sample("w", 1)
    key = next(batches).info.key.numpy()
    with pytest.raises(MillpondError, match="priority 0 is nan"):
        batches.update_priorities(key, [np.nan])
    raw = {"keys": key.tobytes(), "priorities": np.float32(-1).tobytes()}
    messages = [
        pb.SampleRequest(open={"protocol": 2, "table": "w", "size": 1}),
        pb.SampleRequest(update=raw),
    ]
    with (
        grpc.insecure_channel(client.server.address, [("grpc.enable_http_proxy", 0)]) as channel,
        pytest.raises(grpc.RpcError, match="priority 0 is -1"),
    ):
        list(ReplayStub(channel).Sample(iter(messages), timeout=60))
    assert client.top_priorities("w", 4).info.priority.tolist() == [1] * 4


def test_a_server_says_when_every_priority_is_zero(serve, caplog):
    client = serve(WindowTable("w", 100))
    fill(client, chunk(4))
    with client.sample("w", 1) as batches:
        batches.update_priorities(client.top_priorities("w", 4).info.key, np.zeros(4))
    with pytest.raises(TimeoutError, match="all have zero"):
        next(client.sample("w", 1, timeout=0.1))
    assert eventually(lambda: "all have zero" in caplog.text)


def test_no_start_of_a_server_gives_out_a_key_again(tmp_path):
    kept, keys = WindowTable("w", 100), []
    for table in (WindowTable("w", 100), kept, kept):
        with (
            Server([table], "127.0.0.1:0", out=tmp_path) as server,
            Client(server.address) as client,
        ):
            fill(client, chunk(2))
            with client.sample("w", 1) as batches:
                batches.update_priorities(keys, [7] * len(keys))
            top = client.top_priorities("w", 9).info
            keys += [key for key in top.key.tolist() if key not in keys]
    # The last two came in at the highest priority so far.
    assert (len(keys), top.priority.tolist()) == (6, [7] * 6)
    assert len({key >> 46 for key in keys}) == 3
    epoch = json.loads((tmp_path / "replay-ledger.json").read_text())["epoch"]
    assert (epoch - 1 + zlib.crc32(b"w")) % 2047 + 1 == keys[-1] >> 46
    (tmp_path / "replay-ledger.json").write_text("{")
    with pytest.raises(ConfigError, match="replay-ledger.json"):
        Server([kept], "127.0.0.1:0", out=tmp_path)
