import pytest

from support import PRETEND_GPU


@pytest.fixture
def machine():
    """The pretend GPU's state, for tests that need a fault or a count that no real card gives."""
    if not PRETEND_GPU:
        pytest.skip("needs the pretend GPU of `make test-pretend-gpu`")
    from pretend_cuda import machine

    before = vars(machine).copy()
    yield machine
    vars(machine).update(before)
