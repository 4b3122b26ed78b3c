"""Facts that only a run under way can show: the three services' metrics, and the status."""

from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

import millpond
from support import eventually, fetch, logged, start_command

LEARNER_SETTINGS = (
    "--steps=1e9",
    "--set=tables.windows.kind=window",
    "--set=env.lanes=8",
    "--set=learners.main.batch_size=256",
)


class Run(NamedTuple):
    server: millpond.Server
    processes: dict  # the learner and the actor, by name


@contextmanager
def started(folder):
    """Starts PPO on CartPole, beside a window table that has a scorer and a limiter."""
    tables = [
        millpond.PathTable("paths", max_lag=1),
        millpond.WindowTable("windows", 10_000, scorer="events", keep_prob=1, samples_per_insert=1),
    ]
    with ExitStack() as stack:
        server = millpond.Server(tables, "127.0.0.1:0", metrics="127.0.0.1:0", out=folder)
        stack.enter_context(server)
        shared = f"--server={server.address}", "--metrics=127.0.0.1:0"
        commands = {"learner": ("cartpole", *LEARNER_SETTINGS, "--out", folder), "actor": ()}
        processes = {}
        for name, arguments in commands.items():
            processes[name] = stack.enter_context(start_command(name, *arguments, *shared))
            stack.callback(processes[name].kill)
        yield Run(server, processes)


def facts(run):
    pages = {name: logged(each, r"http://(\S+)/metrics") for name, each in run.processes.items()}
    pages["server"] = run.server.metrics_address
    with millpond.Client(run.server.address) as client:
        # Some metrics appear only after an update, an episode's end, a draw or a snapshot.
        eventually(lambda: _has_trained(client.status(), run))
        with client.sample("windows", 8, timeout=60) as batches:
            next(batches)
        client.snapshot()
        status = client.status()
    status["fleet"] = {"ACTOR": next(iter(status["fleet"].values()))}
    for key in _dotted_keys(status):
        yield f"status {key}"
    for service, address in pages.items():
        for family in text_string_to_metric_families(fetch(f"http://{address}/metrics")):
            for sample in family.samples:
                yield f"metric of the {service} {sample.name} is a {family.type}"
                for label in sample.labels:
                    yield f"metric of the {service} {sample.name} has the label {label}"


def _has_trained(status, run):
    for name, process in run.processes.items():
        assert process.poll() is None, f"the {name} has exited:\n{process.stdout.read()}"
    return status["policy_versions"].get("main", 0) >= 3 and status["episodes"] > 0


def _dotted_keys(mapping, prefix=""):
    for key, value in mapping.items():
        yield f"{prefix}{key}"
        if isinstance(value, dict):
            yield from _dotted_keys(value, f"{prefix}{key}.")
