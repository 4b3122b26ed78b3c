"""Finds the processes of a `train` command that a test has started, and reads their memory."""

import re
from pathlib import Path


def children_of(pid):
    return [int(each) for each in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def family_of(pid):
    """A process and all its descendants, parents first."""
    return [pid, *(each for child in children_of(pid) for each in family_of(child))]


def service_of(train, name):
    """The process of the service whose name has `name` in it."""
    (fork_server,) = children_of(train.pid)
    services = children_of(fork_server)
    return next(pid for pid in services if name in Path(f"/proc/{pid}/comm").read_text())


def peak_megabytes(pid):
    """The most memory that a process has had resident."""
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024
