import pytest

from service import ServerProcess


@pytest.fixture
def server(launch, tmp_path):
    return ServerProcess(launch, tmp_path)
