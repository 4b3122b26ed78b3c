"""A stop signal must reach a service as itself, whatever numba is doing."""

import ast
import os
import signal

import pytest
from numba.core import event

from millpond_core.tensors.kernel import kernel
from support import ROOT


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


def test_no_kernel_of_an_actor_or_a_learner_returns_an_array():
    kernels = [
        node
        for folder in ("actor", "core", "learner")
        for path in (ROOT / folder).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if any("kernel" in ast.unparse(each) for each in getattr(node, "decorator_list", ()))
    ]
    assert kernels
    assert [each.name for each in kernels if "Array" in ast.unparse(each.returns)] == []
