"""The fleet, recent rates and the bottleneck."""

import os
import socket

import pytest

from millpond import MillpondError
from millpond.cli.status_view import show_status
from millpond_core.proto import replay_pb2 as pb
from millpond_replay.monitor.status import bottleneck
from support import WEIGHTS, chunk, eventually, scrape, table_status


def test_each_writer_is_in_the_status_and_the_metrics_until_it_leaves(serve):
    client = serve()
    client.publish(WEIGHTS)
    writers = [client.writer("paths"), client.writer("paths"), client.writer("paths", name="far")]
    writers[2].next_policy()
    for lanes, writer in enumerate(writers, 1):
        writer.write(chunk(5, lanes))
        writer.flush()
    default = f"{socket.gethostname()}-{os.getpid()}"
    fleet = client.status()["fleet"]
    assert {name: (a["lanes"], a["steps"], a["policy_version"]) for name, a in fleet.items()} == {
        default: (1, 5, 0),
        f"{default}#2": (2, 10, 0),
        "far": (3, 15, 1),
    }
    series = ("millpond_fleet_steps_total", "far", "127.0.0.1")
    assert scrape(client.server.metrics_address)[series] == 15
    writers[2].close()
    assert series not in scrape(client.server.metrics_address)


@pytest.mark.parametrize("name", ["x" * 101, "red\x1b[31m"])
def test_a_name_that_could_not_be_shown_is_refused(serve, name):
    with pytest.raises(MillpondError, match="100 printable characters"):
        serve().writer("paths", name=name)


@pytest.mark.parametrize(
    ("writers", "samplers", "busy", "verdict"),
    [
        (0.7, 0.05, 0.1, "learner"),
        (0.7, 0.05, 0.95, "learner"),
        (0.05, 0.9, 0.1, "actors"),
        (0.7, 0.6, 0.1, "credit"),
        (0.1, 0.1, 0.1, "none"),
        (0.7, 0.6, 0.95, "server"),
        (None, 0.0, 0.0, "actors"),
        (0.0, None, 0.0, "learner"),
        (None, None, 0.0, "none"),
    ],
)
def test_the_bottleneck_is_the_side_that_is_waited_for(writers, samplers, busy, verdict):
    """The first two are the shares of time spent waiting; None stands for nobody."""
    table = pb.Status.Table(
        writer_blocked_ratio=writers,
        sampler_blocked_ratio=samplers,
        samplers=int(samplers is not None),
    )
    assert bottleneck(pb.Status(busy_ratio=busy), table, int(writers is not None)) == verdict


def test_status_shows_who_lacks_credit_and_which_side_to_grow(serve, capsys):
    client = serve(max_lag=0, lease_seconds=1000)
    batches = client.sample("paths", 4, timeout=0.2)
    client.publish(WEIGHTS)
    busy, idle = (
        client.writer("paths", lanes=1, chunk_length=4, name=name, timeout=1)
        for name in ("busy", "idle")
    )
    busy.next_policy()
    with pytest.raises(TimeoutError):
        idle.next_policy()
    show_status(client.status())
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "actors: 2 connected, 1 idle for lack of credit" in lines
    assert any(line.startswith("idle 127.0.0.1") and line.endswith("no credit") for line in lines)
    assert "bottleneck of paths: the learner; more actors will not help" in lines

    def waits_for_actors():
        with pytest.raises(TimeoutError):
            next(batches)
        return table_status(client)["bottleneck"] == "actors"

    idle.close()
    eventually(waits_for_actors)
    client.finish()
    assert scrape(client.server.metrics_address)["millpond_run_finished",] == 1
