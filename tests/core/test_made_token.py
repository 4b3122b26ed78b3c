"""The token that a server makes when it is given none."""

import socket
import stat

import pytest

from millpond import Client, ConfigError, PathTable, Server, WindowTable
from millpond_core.system import made_token
from millpond_core.system.address import Address
from proxy import Proxy
from support import chunk, table_status


@pytest.fixture
def tokens(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path / ".millpond/tokens"


def test_only_the_servers_own_user_gets_in(tokens, monkeypatch):
    with Server([PathTable("paths")], "127.0.0.1:0") as server:
        port = Address.parse(server.address).port
        (file,) = tokens.iterdir()
        assert file.name == f"{socket.gethostname()}-{port}"
        assert [stat.S_IMODE(each.stat().st_mode) for each in (tokens, file)] == [0o700, 0o600]
        with Client(f"localhost:{port}") as own:
            assert not own.status()["finished"]
        with monkeypatch.context() as another_user:
            another_user.setenv("HOME", str(tokens / "elsewhere"))
            with pytest.raises(ConfigError, match="refused the token"):
                Client(server.address)
        with Proxy(server.address) as tunnel:
            with pytest.raises(ConfigError, match="has made one, in ~/.millpond/tokens"):
                Client(tunnel.address)
            Client(tunnel.address, token=file.read_text()).close()
    assert not [*tokens.iterdir()]


@pytest.mark.parametrize("access", [{"insecure": True}, {"token": "sesame"}], ids=str)
def test_none_is_made_if_one_is_given_or_anyone_may_come(access, tokens):
    with Server([PathTable("paths")], "127.0.0.1:0", **access) as server:
        assert not tokens.exists()
        Client(server.address, token=access.get("token")).close()


def test_a_writer_goes_on_under_the_new_token_of_a_restarted_server(tokens, tmp_path):
    def started(address):
        return Server([WindowTable("w", 100)], address, out=tmp_path / "run")

    with started("127.0.0.1:0") as first:
        client = Client(first.address)
        writer = client.writer("w")
        writer.write(chunk(3))
        old = next(tokens.iterdir()).read_text()
    with started(first.address), client:
        assert next(tokens.iterdir()).read_text() != old
        writer.write(chunk(2, start=3))
        writer.flush()
        assert table_status(client, "w")["inserted_steps"] == 5


def test_a_call_that_left_with_the_token_of_the_server_before_is_made_again(tokens, monkeypatch):
    with Server([PathTable("paths")], "127.0.0.1:0") as server, Client(server.address) as client:
        read, old = made_token.read, ["stale"]
        monkeypatch.setattr(made_token, "read", lambda address: old.pop() if old else read(address))
        assert "paths" in client.status()["tables"]
        assert not old


def test_servers_on_any_address_share_the_token_in_a_file_that_a_variable_names(
    tmp_path, monkeypatch
):
    monkeypatch.setenv(made_token.SHARED_FILE_VARIABLE, str(tmp_path / "token"))
    assert made_token.is_possible(Address("0.0.0.0", 7420))
    with (
        Server([PathTable("paths")], "127.0.0.1:0") as one,
        Server([PathTable("paths")], "127.0.0.1:0") as other,
    ):
        for server in (one, other):
            Client(server.address).close()
            with pytest.raises(ConfigError, match="refused the token"):
                Client(server.address, token="barley")
    assert [*tmp_path.iterdir()] == [tmp_path / "token"]


def test_a_home_that_cannot_hold_the_token_is_refused_with_the_cure(tokens):
    tokens.parent.touch()
    with pytest.raises(ConfigError, match="cannot write this server's token.*--insecure"):
        Server([PathTable("paths")], "127.0.0.1:0")
