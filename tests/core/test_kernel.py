"""A stop signal must reach a service as itself, whatever numba is doing."""

import os
import signal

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
