"""The order in which the table thread does its work."""

import socket
import threading
from contextlib import ExitStack, closing
from functools import partial

import pytest

from millpond_replay.flow.table_thread import TableThread


def order_of_work(files, posted, has_work_left):
    """Makes jobs of both kinds due at once, and returns what the thread does in that round."""
    done = []
    has_begun, may_go_on = threading.Event(), threading.Event()

    def pump():
        done.append("pump")
        return has_work_left

    with ExitStack() as stack:
        pairs = [[stack.enter_context(end) for end in socket.socketpair()] for _ in range(files)]
        thread = stack.enter_context(closing(TableThread(pump)))

        def begin():
            for ours, theirs in pairs:
                theirs.send(b"!")  # Nothing reads this, so the file stays readable.
                thread.watch(ours, partial(done.append, "file"))
            has_begun.set()
            may_go_on.wait()
            done.clear()

        thread.post(begin)
        has_begun.wait()
        for _ in range(posted):
            thread.post(partial(done.append, "posted"))
        so_far = thread.call(done.copy)
        may_go_on.set()
        return so_far.result(timeout=10)


@pytest.mark.parametrize(("files", "posted"), [(3, 0), (0, 3), (3, 2)])
def test_each_job_is_followed_by_a_pump_and_busy_files_do_not_overtake_posted_jobs(files, posted):
    expected = ["pump"] + ["file", "pump"] * files + ["posted", "pump"] * posted
    assert order_of_work(files, posted, has_work_left=False) == expected


def test_work_that_is_left_waits_for_every_job_that_is_due():
    expected = ["pump", "file", "file", "file", "posted", "posted"]
    assert order_of_work(files=3, posted=2, has_work_left=True) == expected
