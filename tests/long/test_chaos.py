"""Every service is killed, frozen and cut off before a slowed CartPole is solved. It needs root."""

import json
import random
import signal
import time

import pytest

from hosts import HOSTS, dropping_packets, network
from support import ROOT, eventually, lines_of

SLOWED = ("--plugin", ROOT / "benchmarks/slow_simulator.py")
NOTICED = 15  # seconds, by when its peers have given a silent service up
FAULTS = [("kill", 0), ("kill", 3), ("freeze", 3), ("freeze", NOTICED), ("cut off", NOTICED)]


@pytest.mark.timeout(2400)
def test_cartpole_is_solved_through_kills_freezes_and_lost_packets(launch, tmp_path):
    config = ("cartpole", "--out", tmp_path, "--set=server.snapshot_seconds=5")
    joining = ("--server", HOSTS["head"])
    actor = ("actor", *joining, *SLOWED, "--lanes=4")
    commands = {
        "head": ("replay-server", *config, "--listen=0.0.0.0:7420"),
        "learner": (
            *("learner", *config, *joining, "--env=SlowCartPole", "--until-return=475"),
            "--set=learners.main.checkpoint_seconds=5",
        ),
        "one": actor,
        "two": actor,
    }
    plan = [(host, *fault) for host in HOSTS for fault in FAULTS]
    random.Random(0).shuffle(plan)

    with network() as on, (tmp_path / "services.log").open("a") as log:

        def start(host):
            secret = {"MILLPOND_TOKEN": "sesame"}
            return launch(*commands[host], prefix=on[host], variables=secret, stdout=log)

        def recovers():
            """To a new update, with both actors there."""
            newest = max((line["policy_version"] for line in lines_of(tmp_path)), default=0)

            def has_updated():
                assert [each.poll() for each in running.values()] == [None] * len(HOSTS)
                time.sleep(0.1)
                lines = lines_of(tmp_path)[-1:]
                return [e for e in lines if e["policy_version"] > newest and e["actors"] == 2]

            return eventually(has_updated, 120)[0]

        running = {host: start(host) for host in HOSTS}
        versions = [recovers()["policy_version"]]
        for host, fault, seconds in plan:
            if fault == "kill":
                running[host].kill()
                running[host].wait()
                time.sleep(seconds)
                running[host] = start(host)
            elif fault == "freeze":
                running[host].send_signal(signal.SIGSTOP)
                time.sleep(seconds)
                running[host].send_signal(signal.SIGCONT)
            else:
                with dropping_packets(host):
                    time.sleep(seconds)
            since, line = time.monotonic(), recovers()
            versions.append(line["policy_version"])
            print(
                f"{fault} {host} for {seconds} s: updated after {time.monotonic() - since:.0f} s, "
                f"at {line['env_steps']:,} steps and a return of {line['mean_return']}"
            )
            assert (line["mean_return"] or 0) < 475
        assert [running[host].wait(900) for host in ("learner", "one", "two")] == [0, 0, 0]

    summary, lines = json.loads((tmp_path / "summary.json").read_text()), lines_of(tmp_path)
    print(f"a return of {summary['mean_return']} after {summary['env_steps']:,} steps")
    assert (summary["stopped_by"], summary["mean_return"] >= 475) == ("until_return", True)
    assert [line["env_steps"] for line in lines] == [2048 * (n + 1) for n in range(len(lines))]
    for each in (versions, [line["policy_version"] for line in lines]):
        assert each == sorted(set(each))
