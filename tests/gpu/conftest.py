import sys

import pytest

from millpond_core import tensors
from millpond_core.tensors.card import card_of
from support import PRETEND_GPU


@pytest.fixture
def without_bindings(monkeypatch):
    """Makes `cuda.bindings` a package that is not installed."""
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.delitem(sys.modules, "millpond_core.tensors.cuda_memory", raising=False)
    monkeypatch.delattr(tensors, "cuda_memory", raising=False)
    card_of.cache_clear()
    yield
    card_of.cache_clear()


@pytest.fixture
def machine():
    """The pretend GPU's state, for tests that need a fault or a count that no real card gives."""
    if not PRETEND_GPU:
        pytest.skip("needs the pretend GPU of `make test-pretend-gpu`")
    from pretend_cuda import machine

    before = vars(machine).copy()
    yield machine
    vars(machine).update(before)
