from contextlib import closing

import pytest

from released import origin
from released.sides import ReleasedProcess, plugin_flags, variables_for


@pytest.fixture(scope="session", autouse=True)
def _both_sides_are_there():
    if not (origin.INSTALLED / "millpond").is_dir():
        pytest.fail("the release is not installed: run `make test-released`", pytrace=False)
    assert origin.loaded_code() == {"today"}


@pytest.fixture(scope="session")
def released():
    with closing(ReleasedProcess()) as process:
        yield process


@pytest.fixture
def launch_on(launch):
    """Starts a `millpond` command with the code of one side: "released" or "today"."""

    def start(side, *arguments):
        return launch(*arguments, *plugin_flags(), variables=variables_for(side))

    return start
