"""The services of a run, as processes on this machine that talk over loopback."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from millpond.launch import services
from millpond.launch.folders import make_folder
from millpond.launch.local_run import POLL_SECONDS, LocalRun
from millpond.launch.supervisor import ACTOR, FOLLOWER, LEARNER, SERVER, Child, Supervisor
from millpond.launch.user_code import UserCode
from millpond.launch.waits import SERVER_NAME
from millpond_core.system.address import Address
from millpond_core.system.settings import MAIN
from millpond_learner.settings import LocalRank


@contextmanager
def run_as_processes(run: LocalRun) -> Iterator[Iterator[None]]:
    """Starts the services, and stops them when the `with` block ends. They save as they stop.

    Yields:
        An iterator that keeps the run going. It yields ten times a second, and after the end.
    """
    with Supervisor(make_folder(run.folder / "logs"), run.on_activity) as supervisor:
        yield _waiting_for_learners(supervisor, _start_services(supervisor, run))


def _waiting_for_learners(supervisor: Supervisor, learners: Mapping[str, Child]) -> Iterator[None]:
    while not all(learner.exit_code == 0 for learner in learners.values()):
        restarted = supervisor.check(POLL_SECONDS)
        # A new server lets nobody join until the main learner has said how the run stands.
        if any(child.role is SERVER for child in restarted) and learners[MAIN].exit_code == 0:
            for rank in learners[MAIN].gang or [learners[MAIN]]:
                if rank.exit_code is not None:
                    supervisor.launch(rank)
        yield


def _start_services(supervisor: Supervisor, run: LocalRun) -> dict[str, Child]:
    """Starts the server, the learners and the actors. Returns the learners by name."""
    settings, config, code = run.settings, run.config_source, run.code
    # Plugins can be slow to import, and a server needs them only for a scorer or a kind of table.
    server_needs_plugins = any(
        getattr(table, "scorer", None) or not type(table).__module__.startswith("millpond_replay.")
        for table in settings.tables.values()
    )
    serve = partial(
        services.replay_server,
        config,
        replace(code, library=None) if server_needs_plugins else UserCode(),
        listen=run.link.address,
        access=run.access,
        metrics=next(run.metrics_addresses),
        out=run.folder,
        has_local_learners=True,
    )
    supervisor.start(SERVER_NAME, serve, SERVER)

    learners = {}
    for name in settings.learners:
        learn = partial(
            services.learner,
            config,
            code,
            name=name,
            server=run.link,
            metrics=next(run.metrics_addresses),
            out=run.folder,
        )
        if name == MAIN and settings.run.ranks > 1:
            learners[name] = _start_ranks(supervisor, learn, settings.run.ranks, run.threads)
        else:
            process_name = "learner" if name == MAIN else f"learner-{name}"
            learners[name] = supervisor.start(process_name, learn, LEARNER, run.threads)

    for number in range(settings.run.actors):
        act = partial(services.actor, code, server=run.link, metrics=next(run.metrics_addresses))
        supervisor.start(f"actor-{number}", act, ACTOR)
    return learners


def _start_ranks(
    supervisor: Supervisor, learn: Callable[..., None], count: int, threads: int
) -> Child:
    """Starts the ranks of the main learner, and returns the first."""
    port = Address.parse(services.ANY_LOCAL_PORT).check_free().port
    gang = []
    for rank in range(count):
        work = partial(learn, local_rank=LocalRank(rank, count, port))
        name, role = (f"learner-rank-{rank}", FOLLOWER) if rank else ("learner", LEARNER)
        gang.append(supervisor.start(name, work, role, threads))
    for child in gang:
        child.gang = gang
    return gang[0]
