"""The services of a run, taking turns in the process that called `train`."""

import time
from bdb import BdbQuit
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial

import torch
from greenlet import greenlet

from millpond.config.config import Config
from millpond.launch import services
from millpond.launch.local_run import POLL_SECONDS, LocalRun
from millpond.launch.placement import make_tables
from millpond.launch.turns import Turns
from millpond.launch.waits import SERVER_NAME, THIS_PROCESS, describe_waits
from millpond_actor.loop import run_actor
from millpond_actor.vectors.failure import original_exception
from millpond_core.client.direct import DirectCall
from millpond_core.data.seeding import keeping_generators, mixed_seed
from millpond_core.errors import EnvError
from millpond_core.system import activity
from millpond_replay.server import Server
from millpond_replay.tables.table import Table
from millpond_replay.tables.windows.settings import WindowSettings

_IDLE_SECONDS = 0.001


class _Line:
    """The `DirectLine` of the run's clients."""

    def __init__(self, server: Server, turns: Turns) -> None:
        self.call: Callable[..., DirectCall] = server._direct_calls.call
        self.pause = turns.pause


@contextmanager
def run_in_process(run: LocalRun) -> Iterator[Iterator[None]]:
    """Does what `run_as_processes` does, with one actor. The run moves only inside the iterator."""
    settings = run.settings
    with ExitStack() as stack:
        stack.enter_context(_leaving_no_trace(run.threads, partial(run.on_activity, THIS_PROCESS)))
        server = Server(
            _seeded_tables(settings),
            run.link.address,
            **vars(run.access),
            metrics=next(run.metrics_addresses),
            out=run.folder,
            **settings.server.model_dump(),
        )
        stack.callback(services.save_status, server, run.folder)
        stack.enter_context(server)
        turns = stack.enter_context(closing(Turns()))
        link = replace(run.link, direct=_Line(server, turns))
        learn = partial(services.learn, run.config_source, run.code, server=link, out=run.folder)
        learners = [
            turns.add(partial(learn, name=name, metrics=next(run.metrics_addresses)))
            for name in settings.learners
        ]
        act = partial(_act, settings, link, next(run.metrics_addresses))
        actors = [turns.add(act)] if settings.run.actors else []
        yield _giving_turns(server, learners, actors, run.on_activity)


def _giving_turns(
    server: Server,
    learners: list[greenlet],
    actors: list[greenlet],
    on_activity: Callable[[str, str], None],
) -> Iterator[None]:
    """Goes round the services, and before each turn hands out what the server has answered."""
    yielded_at = time.monotonic()
    while not all(each.dead for each in learners):
        has_moved = False
        for service in (each for each in (*learners, *actors) if not each.dead):
            has_moved |= server._direct_calls.deliver()
            try:
                service.switch()
            except BdbQuit:
                raise KeyboardInterrupt from None
        if not has_moved:
            time.sleep(_IDLE_SECONDS)
        if time.monotonic() > yielded_at + POLL_SECONDS:
            on_activity(SERVER_NAME, describe_waits(server.status()))
            yield
            yielded_at = time.monotonic()
    yield


@contextmanager
def _leaving_no_trace(threads: int, listener: Callable[[str], None]) -> Iterator[None]:
    """Sets the process up for a run, and then gives the caller back its generators and threads."""
    threads_before = torch.get_num_threads()
    torch.set_num_threads(threads)
    activity.listeners.append(listener)
    try:
        with keeping_generators(), torch.enable_grad():
            yield
    finally:
        activity.listeners.remove(listener)
        torch.set_num_threads(threads_before)


def _seeded_tables(settings: Config) -> list[Table]:
    """Makes the tables. A window table that has no seed gets one from the run's."""
    tables = dict(settings.tables)
    for number, (name, table) in enumerate(tables.items()):
        if isinstance(table, WindowSettings) and table.seed is None:
            seed = mixed_seed([settings.run.seed, number])
            tables[name] = table.model_copy(update={"seed": seed})
    return make_tables(settings.to_sections(), tables, has_local_learners=False)


def _act(settings: Config, link: services.ServerLink, metrics: str | None) -> None:
    """Runs the actor. The environment's first failure ends the run, with its own exception."""
    changes: dict[str, object] = {"compile": False, "max_failures": 1}
    if settings.env.backend != "envpool":  # Its threads run no Python.
        changes |= {"runner": "auto", "workers": 1}
    try:
        with services.connected(link, metrics) as (client, registry):
            return run_actor(client, None, changes, registry)
    except EnvError as error:
        failure = original_exception(error)
    # If it were raised inside the handler, its traceback would start with our own error.
    raise failure
