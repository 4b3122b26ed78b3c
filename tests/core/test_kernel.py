"""A stop signal must reach a service as itself, whatever numba is doing."""

import os
import resource
import signal

import numba
import pytest
from numba.core import event

from millpond_core.tensors.kernel import kernel


def test_ctrl_c_waits_for_a_compilation_and_is_then_raised():
    class Interrupts(event.Listener):
        def on_start(self, _):
            os.kill(os.getpid(), signal.SIGINT)

        def on_end(self, _):
            pass

    namespace = {}
    exec("def double(x): return 2 * x", namespace)  # It has no file, and so no cache.
    double = kernel(namespace["double"])
    with event.install_listener("numba:compile", Interrupts()), pytest.raises(KeyboardInterrupt):
        double(1)
    assert len(double.signatures) == 1


def add_one(number):
    return number + 1


@pytest.mark.parametrize("damaged", ["*.nbi", "*.nbc"])
def test_a_damaged_cache_is_made_anew(damaged, tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    kernel(add_one)(1)
    (file,) = tmp_path.rglob(damaged)
    file.write_bytes(file.read_bytes()[:40])
    for hits in (0, 1):
        again = kernel(add_one)
        assert (again(1), sum(again.stats.cache_hits.values())) == (2, hits)


def test_a_cache_with_no_room_is_done_without(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    compiled = kernel(add_one)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        result = compiled(1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (result, [*tmp_path.rglob("*.nb?")]) == (2, [])
