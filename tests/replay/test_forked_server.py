"""A forked child leaves its parent's server alone."""

import multiprocessing

import pytest

from millpond import Client, Server, WindowTable


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_closing_a_server_in_a_forked_child_does_nothing():
    with Server([WindowTable("windows", 10)], address="127.0.0.1:0") as server:
        child = multiprocessing.get_context("fork").Process(target=server.close)
        child.start()
        child.join(10)
        exit_code = child.exitcode
        child.kill()
        assert exit_code == 0
        with Client(server.address) as client:
            assert list(client.status()["tables"]) == ["windows"]
