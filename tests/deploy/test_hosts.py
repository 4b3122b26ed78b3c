"""The services on separate hosts: network namespaces, joined by a bridge. It needs root."""

import json

import pytest

from hosts import HOSTS, network
from support import holds, logged, make_certificate, run_command


@pytest.fixture
def on():
    with network() as words:
        yield words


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
    assert not holds(run, b"sesame")
