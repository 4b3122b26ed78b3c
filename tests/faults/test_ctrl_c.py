"""Whoever catches Ctrl-C, as a notebook does, can go on with the same table, writer or sampler."""

import faulthandler
import itertools
import signal
import sys
import threading

import numpy as np
import pytest

from millpond import Client, PathTable, Server, WindowTable
from millpond_core.system.interrupts import Uninterrupted
from numbered import Numbered
from support import WEIGHTS, eventually, table_status


def ctrl_c_at_each_line(call):
    """Makes the call again and again, with Ctrl-C one line later each time. Yields after each."""
    for count in itertools.count():
        lines = itertools.count()

        def trace(frame, event, _, count=count, lines=lines):
            if event == "line" and next(lines) == count:
                signal.raise_signal(signal.SIGINT)
            is_ours = frame.f_globals["__name__"].startswith(("millpond", "threading"))
            return trace if is_ours else None

        try:
            sys.settrace(trace)
            call()
        except KeyboardInterrupt:
            pass
        else:
            assert next(lines) <= count, "Ctrl-C was swallowed"
            assert count > 20
            return
        finally:
            sys.settrace(None)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        yield


class Counting:
    """Adds steps whose observations count up. It remembers those whose `add` returned."""

    def __init__(self, target):
        self.target = target
        self.tried = 0
        self.added = []

    def add(self):
        self.tried += 1
        number = self.tried
        step = {"obs": np.float32(number), "next_obs": np.float32(number + 1), "id": number}
        values = {"reward": 1.0, "value": 0.0, "next_value": 0.0}
        self.target.add(step | values | {"terminated": False, "truncated": False})
        self.added.append(number)

    def add_and_end(self):
        """Ends the path too, so that a path table can serve the step."""
        self.add()
        self.target.end_writer()

    def check(self, steps):
        """A step whose `add` was interrupted may be there or not. None is there twice."""
        ids = np.asarray(steps["id"])
        assert (np.diff(ids) > 0).all()
        assert set(ids) >= {each for each in self.added if each >= ids[0]}
        assert np.array_equal(steps["obs"], ids)
        assert np.array_equal(steps["next_obs"], ids + 1)


def joined(episodes):
    """The steps on both sides of the gaps that the interrupts have left."""
    return {name: np.concatenate([each[name] for each in episodes]) for name in episodes[0]}


def test_a_window_table_stays_whole_if_add_is_interrupted():
    table = WindowTable("t", 8, window=3)
    source = Counting(table)
    for _ in range(8):
        source.add()
    for _ in ctrl_c_at_each_line(source.add):
        source.add()
        episodes = list(table.episodes())
        source.check(joined(episodes))
        assert len(table) == len(joined(episodes)["id"]) == 8
        parts = [each["id"].tolist() for each in episodes]
        windows = [ids[start : start + 3] for ids in parts for start in range(len(ids))]
        ready = windows[: len(windows) - min(len(parts[-1]), 2)]  # The last part may go on.
        batch = table.sample(256)
        drawn = zip(batch["id"], batch.info.mask, strict=True)
        assert {tuple(ids[mask].tolist()) for ids, mask in drawn} == set(map(tuple, ready))


def test_a_path_table_stores_no_step_twice_if_add_is_interrupted():
    table = PathTable("t", 64, gamma=1, lam=1, normalize=False)
    source = Counting(table)
    source.add_and_end()
    table.sample()
    for _ in ctrl_c_at_each_line(source.add_and_end):
        source.add_and_end()
        source.check(table.sample())
        assert len(table) == 0


def test_a_path_table_keeps_no_steps_aside_if_sample_is_interrupted():
    table = PathTable("t", 64)
    source = Counting(table)
    source.add_and_end()
    for _ in ctrl_c_at_each_line(table.sample):
        source.add_and_end()
        source.check(table.sample())
        assert len(table) == 0
        source.add_and_end()


@pytest.fixture
def client(caplog, shares_memory):
    tables = [WindowTable("windows", 100_000, window=1), PathTable("paths", 100_000)]
    with Server(tables, "127.0.0.1:0") as server, Client(server.address) as client:
        yield client
    assert not caplog.get_records("call"), "Ctrl-C must not look like an outage"


def test_a_writer_sends_each_step_once_if_add_or_flush_is_interrupted(client):
    with client.writer("windows", chunk_length=1, timeout=10) as writer:
        source = Counting(writer)

        def add_and_flush():
            source.add()
            writer.flush()

        add_and_flush()
        for _ in ctrl_c_at_each_line(add_and_flush):
            add_and_flush()
    steps = joined(list(client.episodes("windows")))
    assert steps["id"][0] == 1
    source.check(steps)


def test_a_writer_still_gets_credit_if_next_policy_is_interrupted(client):
    client.publish(WEIGHTS)
    source = Numbered(1)
    with client.writer("windows", lanes=1, chunk_length=4, timeout=10) as writer:
        for _ in ctrl_c_at_each_line(writer.next_policy):
            assert writer.next_policy().version == 1
            assert writer.credit == 4
            writer.write(source.chunk(4))


def test_a_window_sampler_loses_no_priorities_if_it_is_interrupted(client):
    with client.writer("windows") as writer:
        writer.write(Numbered(10).chunk(25))
    with client.sample("windows", 4, timeout=10) as batches:
        updates = 0
        for _ in ctrl_c_at_each_line(lambda: next(batches)):
            for _ in range(3):
                batches.update_priorities(next(batches).info.key, np.ones(4))
                updates += 4
    eventually(lambda: table_status(client, "windows")["priority_updates"] == updates)


def test_a_path_sampler_loses_at_most_the_batch_of_an_interrupted_call(client):
    with client.writer("paths") as writer:
        writer.write(Numbered(1).chunk(20_000))
    with client.sample("paths", 4, timeout=10) as batches:
        ids = next(batches)["id"].tolist()
        for _ in ctrl_c_at_each_line(lambda: next(batches)):
            last, ids = ids[-1], next(batches)["id"].tolist()
            assert ids[0] - last in (1, 5)
            assert ids == [*range(ids[0], ids[0] + 4)]


def test_ctrl_c_ends_a_wait_that_has_no_timeout(client):
    table = WindowTable("t", 8, window=1)
    with client.sample("paths", 4) as batches, client.writer("paths") as writer:
        for wait in (lambda: table.sample(1, timeout=None), batches.__next__, writer.next_policy):
            threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
            with pytest.raises(KeyboardInterrupt):
                wait()


def test_a_handler_that_was_set_in_c_stays(tmp_path):
    with (tmp_path / "dump").open("w") as file:
        faulthandler.register(signal.SIGINT, file, chain=True)
        try:
            Counting(WindowTable("t", 8, window=1)).add()
            with pytest.raises(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
        finally:
            faulthandler.unregister(signal.SIGINT)
    assert "most recent call first" in (tmp_path / "dump").read_text()


def test_a_second_ctrl_c_does_not_wait():
    survived = []
    with pytest.raises(KeyboardInterrupt), Uninterrupted():  # noqa: PT012
        for press in (1, 2):
            signal.raise_signal(signal.SIGINT)
            survived.append(press)
    assert survived == [1]


def test_a_programs_own_handler_runs_once_after_the_block():
    events = []
    before = signal.signal(signal.SIGTERM, lambda number, frame: events.append(number))
    try:
        with Uninterrupted():
            signal.raise_signal(signal.SIGTERM)
            signal.raise_signal(signal.SIGTERM)
            events.append("end of the block")
    finally:
        signal.signal(signal.SIGTERM, before)
    assert events == ["end of the block", signal.SIGTERM]
