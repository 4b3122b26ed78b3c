"""Which threads Linux treats as batch work."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from millpond_core.system.scheduling import schedule_as_batch_work

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_OTHER,
    reason="needs Linux, with its usual scheduling policy",
)


def policy_after(*steps):
    """Runs the steps on a new thread, and returns that thread's policy."""
    with ThreadPoolExecutor(1) as thread:
        for step in steps:
            thread.submit(step).result()
        return thread.submit(os.sched_getscheduler, 0).result()


def test_a_servers_and_a_streams_threads_are_batch_work_and_the_users_is_not(serve):
    earlier = set(threading.enumerate())
    with serve().writer("paths"):
        threads = [t for t in threading.enumerate() if t not in earlier or "grpc" in t.name]
        names = ("millpond-tables", "millpond-grpc", "millpond-stream")
        found = {t.name: os.sched_getscheduler(t.native_id) for t in threads if t.name in names}
    assert found == dict.fromkeys(names, os.SCHED_BATCH)
    assert os.sched_getscheduler(0) == os.SCHED_OTHER


def test_a_policy_that_the_user_chose_is_kept():
    def choose_idle():
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))

    assert policy_after(choose_idle, schedule_as_batch_work) == os.SCHED_IDLE


def test_a_sandbox_that_forbids_it_is_no_error(monkeypatch):
    def forbid(*_):
        raise PermissionError

    monkeypatch.setattr(os, "sched_setscheduler", forbid)
    assert policy_after(schedule_as_batch_work) == os.SCHED_OTHER
