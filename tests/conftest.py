import signal
from contextlib import ExitStack

import pytest
import torch

from millpond import PathTable, Server
from millpond_core.client.run import RunClient
from millpond_replay.tables.rows import backing
from support import GALLERY, compiled, start_command

torch.set_num_threads(1)
# A shell starts background jobs with Ctrl-C ignored, which the commands under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _gpu_rows(request, monkeypatch):
    if request.node.get_closest_marker("gpu_rows"):
        monkeypatch.setattr(backing, "ON_THE_HOST", ())


@pytest.fixture
def serve():
    """Starts a real server with one table, "paths", or with the tables given. Gives a client."""
    with ExitStack() as stack:

        def start(*tables, server=None, **settings):
            tables = tables or [PathTable("paths", **{"device": "cpu"} | settings)]
            # Tests reach it through tunnels and bare stubs too, which would not find a made token.
            options = {"metrics": "127.0.0.1:0", "insecure": True} | (server or {})
            server = Server(tables, "127.0.0.1:0", **options)
            client = RunClient(stack.enter_context(server).address)
            # As if by an exception, so that a writer left waiting does not hold the test up.
            stack.callback(client.__exit__, Exception, None, None)
            client.server = server
            return client

        yield start


@pytest.fixture(scope="session")
def gallery(tmp_path_factory):
    """The example game's library."""
    return compiled(GALLERY / "gallery.c", tmp_path_factory.mktemp("gallery"))


@pytest.fixture
def launch():
    """Starts `millpond` commands, and kills those that are left."""
    processes = []

    def start(*arguments, **options):
        processes.append(start_command(*arguments, **options))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()
