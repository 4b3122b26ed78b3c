"""Whoever catches Ctrl-C, as a notebook does, can go on with the same table or writer."""

import itertools
import linecache
import signal
import sys
import threading

import numpy as np
import pytest

from millpond import Client, PathTable, Server, WindowTable
from millpond_core.system.interrupts import Uninterrupted


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    """A job that a shell runs in the background starts with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def ctrl_c_at_each_line(call):
    """Makes the call again and again, with Ctrl-C one line later each time. Yields after each."""
    for count in itertools.count():
        lines = itertools.count()

        def trace(frame, event, _, count=count, lines=lines):
            # Python itself cannot keep a lock safe from Ctrl-C as a `with` block ends.
            source = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
            if event == "line" and not source.startswith("with ") and next(lines) == count:
                signal.raise_signal(signal.SIGINT)
            return trace if frame.f_globals["__name__"].startswith("millpond") else None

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

    def check(self, steps):
        """A step whose `add` was interrupted may be there or not. None is there twice."""
        ids = np.asarray(steps["id"])
        assert (np.diff(ids) > 0).all()
        assert set(ids) >= {each for each in self.added if each >= ids[0]}
        assert np.array_equal(steps["obs"], ids)
        assert np.array_equal(steps["next_obs"], ids + 1)


def test_a_window_table_stays_whole_if_add_is_interrupted():
    table = WindowTable("t", 8, window=3)
    source = Counting(table)
    for _ in range(8):
        source.add()
    for _ in ctrl_c_at_each_line(source.add):
        source.add()
        (episode,) = table.episodes()
        source.check(episode)
        assert len(table) == len(episode["id"]) == 8
        ids = episode["id"].tolist()
        drawn = {tuple(window) for window in table.sample(256)["id"].tolist()}
        assert drawn == {tuple(ids[start : start + 3]) for start in range(6)}


def test_a_path_table_stores_no_step_twice_if_add_is_interrupted():
    table = PathTable("t", 64, gamma=1, lam=1, normalize=False)
    source = Counting(table)

    def add_and_end():
        source.add()
        table.end_writer()

    add_and_end()
    table.sample()
    for _ in ctrl_c_at_each_line(add_and_end):
        add_and_end()
        source.check(table.sample())
        assert len(table) == 0


def test_a_path_table_keeps_no_steps_aside_if_sample_is_interrupted():
    table = PathTable("t", 64)
    source = Counting(table)

    def fill():
        source.add()
        table.end_writer()

    fill()
    for _ in ctrl_c_at_each_line(table.sample):
        fill()
        source.check(table.sample())
        assert len(table) == 0
        fill()


def test_a_writer_sends_each_step_once_if_add_is_interrupted():
    with (
        Server([WindowTable("t", 100_000, window=1)], "127.0.0.1:0") as server,
        Client(server.address) as client,
    ):
        with client.writer("t", chunk_length=1, timeout=10) as writer:
            source = Counting(writer)
            source.add()
            for _ in ctrl_c_at_each_line(source.add):
                source.add()
                writer.flush()
        (episode,) = client.episodes("t")
    assert episode["id"][0] == 1
    source.check(episode)


def test_ctrl_c_ends_a_wait_that_has_no_timeout():
    table = WindowTable("t", 8, window=1)
    threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        table.sample(1, timeout=None)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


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
