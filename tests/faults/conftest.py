import pytest

from service import ServerProcess


@pytest.fixture(params=["shared memory", "grpc"])
def shares_memory(request, monkeypatch):
    """Runs a test over each transport, in its own process and in those that it starts."""
    shares = request.param == "shared memory"
    monkeypatch.setenv("MILLPOND_SHARED_MEMORY", str(shares))
    return shares


@pytest.fixture
def server(launch, tmp_path, shares_memory):
    return ServerProcess(launch, tmp_path, "--insecure")  # Some tests reach it through a tunnel.
