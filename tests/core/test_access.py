"""Tokens and TLS."""

import json
import subprocess

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from millpond import Client, ConfigError, PathTable, Server
from millpond_core.proto import replay_pb2 as pb
from millpond_core.system.access import ClientAccess, ServerAccess, read_token
from support import WEIGHTS, chunk, make_certificate, run_command

DIRECT = [("grpc.enable_http_proxy", 0)]


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    cert, key = make_certificate(folder / "ours", "DNS:pond,IP:127.0.0.1")
    other_cert, other_key = make_certificate(folder / "theirs")
    locked = folder / "locked.pem"
    command = ["openssl", "pkey", "-in", key, "-aes128", "-passout", "pass:word", "-out", locked]
    subprocess.run(command, check=True)
    files = {"cert": cert, "key": key, "other_cert": other_cert, "other_key": other_key}
    return files | {"locked": locked, "missing": folder / "missing.pem", None: None}


@pytest.fixture(scope="module")
def server(pems):
    guard = {"token": "sesame", "tls_cert": pems["cert"], "tls_key": pems["key"]}
    with Server([PathTable("paths")], "127.0.0.1:0", **guard, health="127.0.0.1:0") as server:
        yield server


@pytest.mark.parametrize("name", [None, "pond"])
def test_steps_and_weights_cross_tls(server, pems, name):
    with Client(server.address, token="sesame", tls_ca=pems["cert"], tls_name=name) as client:
        assert client.publish(WEIGHTS, name=str(name)) == 1
        with client.writer("paths") as writer:
            writer.write(chunk(3))
        assert next(client.sample("paths", 3))["id"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("ca", "name", "reason"),
    [
        (None, None, "uses TLS: give --tls-ca"),
        ("other_cert", None, r"cannot be trusted: self.signed certificate \(see --tls-ca"),
        ("cert", "lake", r"not valid for 'lake'.* \(see --tls-name"),
    ],
)
def test_a_client_that_tls_keeps_out_says_why_without_waiting(server, pems, ca, name, reason):
    with pytest.raises(ConfigError, match=reason):
        Client(server.address, token="sesame", tls_ca=pems[ca], tls_name=name, connect_timeout=1e6)


def test_a_client_with_tls_never_falls_back_to_a_plain_server(serve, pems):
    with pytest.raises(ConfigError, match="does not use TLS"):
        Client(serve().server.address, tls_ca=pems["cert"], connect_timeout=1e6)


@pytest.mark.parametrize(
    ("cert", "key", "reason"),
    [
        ("cert", None, "both a certificate"),
        (None, "key", "both a certificate"),
        ("cert", "other_key", "is not the private key"),
        ("key", "cert", "holds no TLS certificate"),
        ("cert", "locked", "has a password"),
        ("cert", "missing", "cannot read the TLS key .* No such file"),
    ],
)
def test_wrong_tls_files_are_named(pems, cert, key, reason):
    with pytest.raises(ConfigError, match=reason):
        Server([PathTable("paths")], "127.0.0.1:0", tls_cert=pems[cert], tls_key=pems[key])


def test_tls_files_as_windows_saves_them_work(pems, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    for copy in (cert, key):
        copy.write_text(pems[copy.stem].read_text(), encoding="utf-8-sig", newline="\r\n")
    with (
        Server([PathTable("paths")], "127.0.0.1:0", tls_cert=cert, tls_key=key) as server,
        Client(server.address, tls_ca=cert, connect_timeout=5) as client,
    ):
        assert client.publish(WEIGHTS) == 1


def test_the_health_port_has_no_tls_and_nothing_but_health(server):
    with grpc.insecure_channel(server.health_address, DIRECT) as channel:
        request = health_pb2.HealthCheckRequest(service="millpond.v1.Replay")
        answer = health_pb2_grpc.HealthStub(channel).Check(request, timeout=30)
        assert answer.status == answer.SERVING
        call = channel.stream_stream("/millpond.v1.Replay/GetStatus")
        assert call(iter([b""]), timeout=30).code() == grpc.StatusCode.UNIMPLEMENTED


@pytest.mark.parametrize(
    "given", [None, "Bearer barley", "Bearer sesam", "Bearer sesames", "sesame"]
)
def test_a_wrong_or_missing_token_is_refused_on_every_call_but_health(server, pems, given):
    methods = pb.DESCRIPTOR.services_by_name["Replay"].methods
    paths = [f"/millpond.v1.Replay/{method.name}" for method in methods]
    paths.append("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo")
    trust = grpc.ssl_channel_credentials(pems["cert"].read_bytes())
    options = {"metadata": [("authorization", given)] if given else [], "timeout": 30}
    with grpc.secure_channel(server.address, trust, DIRECT) as channel:
        codes = {channel.stream_stream(path)(iter([b""]), **options).code() for path in paths}
        answer = health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(), **options
        )
    assert (codes, answer.status) == ({grpc.StatusCode.UNAUTHENTICATED}, answer.SERVING)


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16"])
def test_a_token_file_is_read_as_editors_and_shells_save_it(encoding, tmp_path):
    (tmp_path / "token").write_text("sesame\r\n", encoding)
    assert read_token(tmp_path / "token") == "sesame"


def test_an_empty_token_file_does_not_mean_no_token(tmp_path):
    (tmp_path / "token").write_text("\n")
    with pytest.raises(ConfigError, match="is empty"):
        read_token(tmp_path / "token")


@pytest.mark.parametrize("access", [ClientAccess, ServerAccess])
def test_a_token_is_in_no_repr_and_no_error(access):
    assert "sesame" not in repr(access("sesame"))
    with pytest.raises(ConfigError, match="printable ASCII") as refusal:
        access("open sesame")
    assert "sesame" not in str(refusal.value)


def test_between_token_and_token_file_a_flag_beats_a_variable(server, pems, tmp_path):
    (right := tmp_path / "right").write_text("sesame\n")
    (wrong := tmp_path / "wrong").write_text("barley\n")

    def status(*flags, **variables):
        variables = {f"MILLPOND_{name.upper()}": str(value) for name, value in variables.items()}
        joining = ("--server", server.address, "--tls-ca", pems["cert"])
        return run_command("status", "--json", *joining, *flags, variables=variables)

    assert "paths" in json.loads(status("--token-file", right, token="barley")[1])["tables"]
    assert status("--token=sesame", token_file=wrong)[0] == 0
    assert status(token="sesame", token_file=right) == (
        2,
        "error: there is both a token and a token file: give only one\n",
    )
