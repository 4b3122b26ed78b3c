"""Several servers, joined by one client."""

import pickle
import signal
import threading
import time
from collections import Counter
from contextlib import ExitStack

import numpy as np
import pytest
import torch

from millpond import Client, ConfigError, PathTable, Server, ServerUnavailableError, WindowTable
from millpond.launch.evaluation import evaluate
from millpond_core.client.run import RunClient
from millpond_core.system.address import Address
from support import WEIGHTS, chunk, eventually, lane, lines_of, run_command
from window_model import fits


@pytest.fixture
def shards():
    """Starts servers with the tables that a function makes. Gives a client that has `servers`."""
    with ExitStack() as stack:

        def start(make_tables, count=2, **options):
            servers = [
                Server(make_tables(), "127.0.0.1:0", shard=f"{n}/{count}") for n in range(count)
            ]
            addresses = [stack.enter_context(each).address for each in servers]
            client = RunClient(addresses, **options)
            stack.callback(client.__exit__, Exception, None, None)
            client.servers = servers
            return client

        yield start


def windows(name="w", **settings):
    return lambda: [WindowTable(name, 2000, device="cpu", **settings)]


def paths(**settings):
    return lambda: [PathTable("p", device="cpu", **settings)]


def write_to(server, columns, table="w", **options):
    with Client(server.address) as client, client.writer(table) as writer:
        writer.write(columns, **options)


def free_addresses(count):
    return [str(Address.parse("127.0.0.1:0").check_free()) for _ in range(count)]


# Windows


def test_a_new_window_gets_the_highest_priority_of_any_shard(shards):
    client = shards(windows(alpha=1))
    write_to(client.servers[0], chunk(1), priority=[[1]])
    write_to(client.servers[1], chunk(1, start=1), priority=[[100]])
    with client.sample("w", 4) as batches:
        next(batches)
    write_to(client.servers[0], chunk(1, start=2))
    assert client.top_priorities("w", 3).info.priority.tolist() == [100, 100, 1]


def test_shards_with_one_seed_draw_different_slots(shards):
    drawn = []
    for server in shards(windows(seed=1)).servers:
        write_to(server, chunk(1000))
        with Client(server.address) as alone, alone.sample("w", 8) as batches:
            drawn.append(next(batches)["id"].tolist())
    assert drawn[0] != drawn[1]


def test_a_shard_with_no_writers_does_not_name_the_bottleneck(shards):
    client = shards(paths(capacity=10))
    with Client(client.servers[0].address) as alone, alone.writer("p"):
        status = client.status()
        assert status["actors_by_shard"] == {"0/2": 1, "1/2": 0}
        assert status["tables"]["p"]["bottleneck"] == alone.status()["tables"]["p"]["bottleneck"]


def test_the_mean_return_is_of_100_episodes_however_the_writers_are_spread(shards):
    client = shards(windows())
    for server, newest in zip(client.servers, (2, 6), strict=True):
        rewards = lane(*[0] * 50, *[newest] * 50).astype(np.float32)
        write_to(server, chunk(100, reward=rewards, terminated=np.ones((100, 1), bool)))
    eventually(lambda: client.status()["actors"] == 0)
    assert client.status()["mean_return"] == (50 * 2 + 50 * 6) / 100
    assert (client.status()["mean_length"], client.status()["episodes"]) == (1, 200)
    with ExitStack() as stack:
        first, second = (stack.enter_context(Client(each.address)) for each in client.servers)
        stack.enter_context(first.writer("w"))
        assert client.status()["mean_return"] == (50 * 0 + 50 * 2) / 100
        for _ in range(3):
            stack.enter_context(second.writer("w"))
        assert client.status()["mean_return"] == (25 * 2 + 25 * 0 + 50 * 6) / 100
        assert "recent_episodes" not in client.status() | first.status()


@pytest.mark.parametrize(("before", "now"), [("1/2", "1/3"), ("1/2", None), (None, "0/2")])
def test_a_folder_is_refused_to_another_number_of_shards(before, now, tmp_path):
    Server(windows()(), "127.0.0.1:0", shard=before, out=tmp_path).close()
    with pytest.raises(ConfigError, match="give it the --shard that it had"):
        Server(windows()(), "127.0.0.1:0", shard=now, out=tmp_path)
    Server(windows()(), "127.0.0.1:0", shard=before, out=tmp_path).close()


def test_a_learner_refuses_one_shard_alone(shards, tmp_path):
    address = shards(paths()).servers[0].address
    code, output = run_command("learner", "cartpole", "--server", address, "--out", tmp_path)
    assert (code, "give every shard's address" in output) == (2, True)


@pytest.mark.parametrize("alpha", [0, 0.7])
def test_shards_of_10_and_of_900_windows_are_drawn_as_one_table_of_910(shards, alpha):
    client = shards(windows(alpha=alpha, beta=0.6, seed=0))
    priorities = np.random.default_rng(0).uniform(1, 5, 910) * np.repeat([4, 1], [10, 900])
    write_to(client.servers[0], chunk(10), priority=priorities[:10, None])
    write_to(client.servers[1], chunk(900, start=10), priority=priorities[10:, None])
    stated = priorities**alpha / (priorities**alpha).sum()
    drawn = Counter()
    with client.sample("w", 500) as batches:
        for _ in range(200):
            batch = next(batches)
            ids = batch["id"][:, 0].numpy()
            drawn.update(ids.tolist())
            weight = (910 * stated[ids]) ** -0.6
            np.testing.assert_allclose(batch.info.probability, stated[ids], rtol=1e-4)
            np.testing.assert_allclose(batch.info.weight, weight / weight.max(), rtol=1e-4)
    assert fits(drawn, dict(enumerate(stated)))


def test_updates_go_to_the_shard_and_the_table_in_the_key(shards):
    client = shards(lambda: windows("a")() + windows("b")())
    for n, server in enumerate(client.servers):
        write_to(server, chunk(3, start=10 * n), ["a", "b"])
    with client.sample({"a": 0.5, "b": 0.5}, 400) as batches:
        batch = next(batches)
        new = batch["id"] + 100 * batch.info.table[:, None] + 1
        assert len(batch.info.key.unique()) == 12
        batches.update_priorities(batch.info.key, new[:, 0])
        assert batches.update_fields(batch.info.key, {"reward": new}) == 0
    for table, first in (("a", 1), ("b", 101)):
        top = client.top_priorities(table, 4)
        expected = [first + id for id in (12, 11, 10, 2)]
        assert top.info.priority.tolist() == top["reward"][:, 0].tolist() == expected
    assert [each["id"].tolist() for each in client.episodes("a")] == [[0, 1, 2], [10, 11, 12]]
    client.clear("a")
    assert list(client.episodes("a")) == []


def test_the_limiter_counts_all_shards_even_if_one_has_all_the_writers(shards):
    client = shards(windows(min_size=100, samples_per_insert=2, tolerance=10))
    write_to(client.servers[0], chunk(40))
    with (
        client.sample("w", 10, timeout=0.5) as batches,
        Client(client.servers[1].address) as other,
        other.writer("w", timeout=0.5) as writer,
    ):
        writer.write(chunk(59))
        with pytest.raises(TimeoutError, match="min_size = 100 windows, and has had 99"):
            next(batches)
        for _ in range(20):
            writer.write(chunk(5))
            next(batches)
        # 99 windows past min_size earn 198 draws, and the sampler may be 10 ahead.
        with pytest.raises(TimeoutError, match="samples_per_insert = 2"):
            next(batches)
        for _ in range(4):
            writer.write(chunk(50))
        with pytest.raises(TimeoutError, match="no room"):
            writer.flush()
        for _ in range(39):
            next(batches)
        writer.flush()
        assert client.status()["tables"]["w"]["inserted_steps"] == 399


def test_archives_and_events_keep_their_shares(shards):
    client = shards(windows(scorer="events", keep_prob=1))
    write_to(client.servers[0], chunk(50, reward=np.zeros((50, 1))))
    write_to(client.servers[1], chunk(2, start=50, reward=lane(0, 0), terminated=lane(0, 1)))
    batch = next(client.sample("w", 40))
    assert torch.bincount(batch.info.source).tolist() == [20, 10, 10]
    assert batch["id"][batch.info.source == 2].unique().tolist() == [51]


# Paths and policies


@pytest.mark.parametrize("length", [None, 5])
def test_a_path_batch_comes_from_whichever_shards_have_steps(shards, length):
    client = shards(paths(), count=3)
    write_to(client.servers[0], chunk(15), "p")
    write_to(client.servers[2], chunk(100, start=15), "p")
    with client.sample("p", 30, length=length, timeout=2) as batches:
        served = [next(batches)["id"].flatten().tolist() for _ in range(3)]
        with pytest.raises(TimeoutError):
            next(batches)
        write_to(client.servers[1], chunk(5, start=115), "p")
        client.finish()
        served += [each["id"].flatten().tolist() for each in batches]
    assert ([len(each) for each in served], sorted(np.ravel(served))) == ([30] * 4, [*range(120)])


def test_writers_spread_evenly_and_seeds_never_collide(shards):
    client = shards(paths(), count=3)
    threads = [threading.Thread(target=client.writer, args=["p"]) for _ in range(9)]
    for call in (threading.Thread.start, threading.Thread.join):
        list(map(call, threads))
    counts = [server.status()["actors"] for server in client.servers]
    assert (max(counts) - min(counts) <= 2, client.status()["actors"]) == (True, 9)
    blocks = []
    for server in client.servers * 3:
        with RunClient(server.address) as one:
            blocks.append(one.reserve_seeds(400_000))
    assert np.diff(sorted(blocks)).min() >= 400_000


def test_a_policy_has_one_version_everywhere_even_on_a_shard_that_was_away(shards, tmp_path):
    client = shards(paths())
    assert [client.publish(WEIGHTS), client.publish(WEIGHTS)] == [1, 2]
    address = client.servers[0].address
    client.servers[0].close()
    assert client.publish({"w": torch.ones(1)}) == 3
    assert next(client.watch()).version == 3
    assert list(client.status()["shards"].values()) == [False, True]
    with Server(paths()(), address, shard="0/2") as again:
        eventually(lambda: again.status()["policy_versions"] == {"main": 3})
        eventually(lambda: all(client.status()["shards"].values()))
        assert client.publish(WEIGHTS) == again.status()["policy_versions"]["main"] == 4


def test_mistakes_with_shards_are_refused(shards):
    client = shards(paths(), reconnect_timeout=0.3)
    first, second = (each.address for each in client.servers)
    with pickle.loads(pickle.dumps(client)) as copy:
        assert len(copy.status()["shards"]) == 2
    with pytest.raises(ConfigError, match=r"is shard ./2, but its place .* makes it ./2"):
        Client(f"{second},{first}")
    with pytest.raises(ConfigError, match="each shard's once"):
        Client([first, first])
    with pytest.raises(ConfigError, match="cannot keep a group"):
        client.sample("p", 2, group="g", rank=0, world_size=2)
    with pytest.raises(ConfigError, match="given as I/N"):
        Server(paths()(), "127.0.0.1:0", shard="2/2")
    client.servers[0].close()
    with pytest.raises(ServerUnavailableError, match="needs shard 0"):
        client.clear("p")
    client.servers[1].close()
    with pytest.raises(ServerUnavailableError, match="with no shard"):
        client.status()


# Real processes


def test_numbered_steps_outlive_a_shard_that_is_killed_and_comes_back(launch, tmp_path):
    (tmp_path / "c.toml").write_text('[tables.w]\nkind = "window"\nwindow = 4\ndevice = "cpu"')
    addresses = free_addresses(3)

    def start(n):
        where = "--listen", addresses[n], "--shard", f"{n}/3", "--out", tmp_path
        return launch("replay-server", tmp_path / "c.toml", *where)

    servers = [start(n) for n in range(3)]
    with Client(addresses, connect_timeout=90) as client:
        eventually(lambda: all(client.status()["shards"].values()))
        writers = [client.writer("w") for _ in range(6)]
        batches = client.sample("w", 64, timeout=30)
        for t in range(600):
            for number, writer in enumerate(writers):
                writer.write(chunk(5, start=10**6 * number + 5 * t))
            batch = next(batches)
            assert (batch["id"].diff()[batch.info.mask[:, 1:]] == 1).all()
            if t == 100:
                client.snapshot()
            elif t == 200:
                servers[1].send_signal(signal.SIGKILL)
            elif t == 300:
                for writer in writers:
                    writer.flush()
                start(1)
        for writer in writers:
            writer.close()
        episodes = [each["id"] for each in client.episodes("w")]
    assert all((np.diff(each) == 1).all() for each in episodes)
    stored = np.concatenate(episodes)
    assert len(stored) == len(set(stored.tolist()))
    # Two writers were on that shard. They lose what came between its snapshot and its death.
    kept = np.bincount(stored // 10**6)
    assert (sorted(kept)[2:], len(episodes)) == ([3000] * 4, 8)
    assert all(2400 <= each < 3000 for each in sorted(kept)[:2])


@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    ("preset", "ranks", "flags", "target"),
    [
        ("cartpole", 1, ["--until-return=475"], 400),
        ("cartpole", 2, ["--until-return=475"], 400),
        ("cartpole-dqn", 1, [], 400),
        ("cartpole-dqn", 2, ["--steps=60000"], 150),
    ],
)
def test_a_learner_learns_through_two_shards(preset, ranks, flags, target, launch, tmp_path):
    addresses = free_addresses(2)
    for n, address in enumerate(addresses):
        launch("replay-server", preset, "--listen", address, "--shard", f"{n}/2", "--out", tmp_path)
    joining = "--server", ",".join(addresses)
    for _ in range(2):
        launch("actor", *joining, "--lanes=16")
    meeting = Address.parse(free_addresses(1)[0])
    learners = []
    for rank in range(ranks):
        variables = {"RANK": rank, "WORLD_SIZE": ranks, "MASTER_PORT": meeting.port}
        variables = {name: str(each) for name, each in variables.items()}
        variables |= {"MASTER_ADDR": meeting.host, "GLOO_SOCKET_IFNAME": "lo"}
        learners.append(
            launch("learner", preset, *flags, *joining, "--out", tmp_path, variables=variables)
        )
    outputs = [each.communicate()[0] for each in learners]
    assert [each.returncode for each in learners] == [0] * ranks, outputs
    last = lines_of(tmp_path)[-1]
    assert last["dropped_steps"].get("stale", 0) < 0.05 * last["inserted_steps"]
    for address in addresses:
        with Client(address) as shard:
            (table,) = shard.status()["tables"].values()
            assert table["sampled_steps"] > 0.2 * last["env_steps"]
    assert "up" in run_command("status", *joining)[1]
    played = evaluate(tmp_path, episodes=20, seed=0, deterministic=True)
    print(last["env_steps"], last["dropped_steps"], played["mean_return"])
    assert played["mean_return"] > target


def test_a_path_sampler_that_gives_up_and_closes_has_used_no_part(shards):
    client = shards(paths())
    write_to(client.servers[0], chunk(9), "p")
    with (
        client.sample("p", 10, timeout=0.1) as batches,
        pytest.raises(TimeoutError, match="10 steps"),
    ):
        next(batches)
    assert next(client.sample("p"))["id"].tolist() == list(range(9))


def test_every_time_out_holds_while_a_shard_is_frozen(launch, tmp_path):
    (tmp_path / "c.toml").write_text('[tables.p]\n[tables.w]\nkind = "window"')
    addresses = free_addresses(2)
    servers = [
        launch("replay-server", tmp_path / "c.toml", "--listen", address, "--shard", f"{n}/2")
        for n, address in enumerate(addresses)
    ]
    with Client(addresses, connect_timeout=90) as client:
        eventually(lambda: all(client.status()["shards"].values()))
        of_paths, of_windows = (client.sample(table, 4, timeout=0.1) for table in "pw")
        servers[1].send_signal(signal.SIGSTOP)
        calls = [
            lambda: next(of_paths),
            lambda: next(of_windows),
            lambda: of_windows.update_fields([1 << 57], {"reward": np.zeros((1, 1))}),
            lambda: next(client.watch(timeout=0.1)),
            lambda: next(client.sample("w", 4, timeout=0.1)),
            lambda: client.writer("p", timeout=0.1).next_policy(),
            lambda: of_paths.close() or next(iter(of_windows)),
        ]
        for call in calls:
            started = time.monotonic()
            with pytest.raises(TimeoutError):
                call()
            assert time.monotonic() - started < 4  # gRPC would take 12 s to notice.
        servers[1].send_signal(signal.SIGCONT)
