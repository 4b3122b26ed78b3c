"""The services on separate hosts: network namespaces, joined by a bridge. It needs root."""

import json
import os
from contextlib import ExitStack

import pytest

from deployment import output_of
from support import logged, make_certificate, run_command

HOSTS = {"head": "10.77.0.1", "learner": "10.77.0.2", "one": "10.77.0.3", "two": "10.77.0.4"}


@pytest.fixture
def on():
    """By host, the words that run a command there."""
    spaces = {name: f"millpond-{os.getpid()}-{name}" for name in ("switch", *HOSTS)}

    def ip(host, command):
        output_of("ip", "-n", spaces[host], *command.split())

    with ExitStack() as stack:
        for space in spaces.values():
            output_of("ip", "netns", "add", space)
            stack.callback(output_of, "ip", "netns", "delete", space)
        ip("switch", "link add name lan up type bridge")
        for host, address in HOSTS.items():
            ip("switch", f"link add name {host} type veth peer name eth0 netns {spaces[host]}")
            ip("switch", f"link set dev {host} master lan up")
            ip(host, f"address add {address}/24 dev eth0")
            ip(host, "link set eth0 up")
            ip(host, "link set lo up")
        yield {host: ("ip", "netns", "exec", spaces[host]) for host in HOSTS}


def test_four_hosts_learn_cartpole_with_a_token_and_tls(on, launch, tmp_path):
    cert, key = make_certificate(tmp_path / "tls", f"IP:{HOSTS['head']}")
    (token := tmp_path / "token").write_text("sesame\n")
    run = tmp_path / "run"
    tls = ("--server", HOSTS["head"], "--tls-ca", cert)
    joining = (*tls, "--token-file", token)
    server = launch(
        *("replay-server", "cartpole", "--listen=0.0.0.0:7420", "--out", run),
        *("--token-file", token, "--tls-cert", cert, "--tls-key", key),
        prefix=on["head"],
    )
    logged(server, "(listening)")

    for flags, reason in [
        (tls, "refused the token: it is missing or wrong"),
        ((*tls, "--token=barley"), "refused the token: it is missing or wrong"),
        (("--server", HOSTS["head"], "--token-file", token), "uses TLS"),
    ]:
        code, output = run_command("actor", *flags, prefix=on["one"])
        assert (code, reason in output, "barley" in output) == (2, True, False)

    actors = [launch("actor", *joining, prefix=on[host]) for host in ("one", "two")]
    learner = launch(
        *("learner", "cartpole", "--until-return=475", "--out", run, *joining), prefix=on["learner"]
    )
    assert [each.wait(150) for each in (learner, *actors)] == [0, 0, 0]
    server.terminate()
    assert server.wait(60) == 0
    summary = json.loads((run / "summary.json").read_text())
    assert (summary["mean_return"] >= 475, summary["actors"]) == (True, 2)
    assert not any("sesame" in each.stdout.read() for each in (server, learner, *actors))
    assert not any(b"sesame" in file.read_bytes() for file in run.iterdir())
