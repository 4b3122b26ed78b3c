"""A whole run on this machine, from its config to its summary."""

import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from itertools import count, repeat
from pathlib import Path
from typing import Any

import numpy as np

from millpond.config import sources
from millpond.config.config import Config
from millpond.launch import services
from millpond.launch.as_processes import run_as_processes
from millpond.launch.display import Display
from millpond.launch.evaluator import check_evaluated_env
from millpond.launch.folders import cleaning_up_a_failed_start, open_run_folder
from millpond.launch.games import check_game
from millpond.launch.local_run import LocalRun
from millpond.launch.plugin_record import reminding_of_plugins
from millpond.launch.progress import NewLines, newest_line
from millpond.launch.resuming import read_config
from millpond.launch.user_code import UserCode, pickle_for_services
from millpond_actor.environments import check_exists, name_for
from millpond_core.errors import ConfigError, MillpondError
from millpond_core.system import run_folder
from millpond_core.system.access import ClientAccess, ServerAccess
from millpond_core.system.address import Address
from millpond_core.system.files import why_unwritable, write_atomically
from millpond_core.system.scheduling import cores
from millpond_core.system.settings import MAIN
from millpond_learner.trackers.base import check_trackers

_MOST_LEARNER_THREADS = 8


class RunInterrupted(KeyboardInterrupt):
    """`train` was stopped, and its services have ended. `folder` is the run's folder."""

    def __init__(self, folder: Path) -> None:
        super().__init__(f"the run resumes if it is given out={str(folder)!r}")
        self.folder = folder


def train(
    config: sources.Source,
    *,
    env: str | Callable[..., Any] | None = None,
    actors: int | None = None,
    ranks: int | None = None,
    steps: int | None = None,
    until_return: float | None = None,
    seed: int | None = None,
    start_from: str | Path | None = None,
    out: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    plugins: Sequence[str | Path] = (),
    library: str | Path | None = None,
    listen: str = services.ANY_LOCAL_PORT,
    token: str | None = None,
    insecure: bool = False,
    tls_cert: str | Path | None = None,
    tls_key: str | Path | None = None,
    tls_ca: str | Path | None = None,
    tls_name: str | None = None,
    metrics: str | None = None,
    in_process: bool = False,
    progress: bool = True,
    callback: Callable[[dict[str, Any]], object] | None = None,
) -> dict[str, Any]:
    """Trains on this machine, as `millpond train` does.

    A service that is killed is started again. Environments, policies and the like may be registered
    in the calling script: those that the config names are pickled for the services.

    Args:
        config: A preset's name, the path of a TOML file, or a mapping of sections.
        env: Sets `env.id`. It may also be a class or function that makes one environment, which
            is then registered under its own name.
        actors: Sets `run.actors`, the number of actor processes. With 0, it trains offline.
        ranks: Sets `run.ranks`, the number of processes that share the main learner's work.
        steps: Sets `run.steps`, the environment steps to train on, or offline the steps to draw.
        until_return: Sets `run.until_return`, the mean return at which to stop early.
        seed: Sets `run.seed`.
        start_from: Sets `run.start_from`, a run's folder or a policy's file to take weights from.
        out: The run's folder, by default a new one under runs/. A run that it holds is resumed.
        overrides: Sets any other keys, as in `{"learners.main.batch_size": 512}`.
        plugins: Modules or .py files that register your own code.
        library: A simulator that was built against millpond.h.
        listen: The HOST:PORT of the replay server, for actors on other machines to join.
        token: The secret that they must give.
        insecure: Lets anyone who can reach that address join, with no token.
        tls_cert: Turns TLS on, with this certificate (PEM).
        tls_key: That certificate's key (PEM).
        tls_ca: What the run's own clients trust, by default `tls_cert` itself.
        tls_name: The name in the certificate, if it is not the host of `listen`.
        metrics: Serves Prometheus metrics from this HOST:PORT on, one port for each service.
        in_process: Runs the server, the learners and one actor in this process, in turns on this
            thread and without compiling, so that breakpoints, prints and profilers work. An
            exception in your own code then comes out as it was raised.
        progress: Whether to print the run's progress.
        callback: Is called in this process with each new line of metrics.jsonl, while training goes
            on. If it returns False, the run saves and stops, and `stopped_by` is "callback". If it
            raises an exception, the run saves and stops, and `train` raises that.

    Returns:
        The contents of summary.json, and the run's folder as "out".

    Raises:
        ConfigError: An argument or the config is wrong, or does not suit the environment.
        MillpondError: A service failed. The message has the end of its log.
        KeyboardInterrupt: Ctrl-C stopped the run. It is raised once the services have saved.
    """
    started = time.monotonic()
    plugins = [plugins] if isinstance(plugins, str | Path) else list(plugins)
    code = UserCode(plugins, library or None)
    code.load()
    given = {
        "env": _id_of(env),
        "actors": actors,
        "ranks": ranks,
        "steps": steps,
        "until_return": until_return,
        "seed": seed,
        "start_from": start_from and str(start_from),
    }
    shortcuts = {sources.SHORTCUTS[key]: value for key, value in given.items() if value is not None}
    overrides = {**(overrides or {}), **shortcuts}
    with reminding_of_plugins(Path(out), code) if out else nullcontext():
        settings = read_config(config, overrides, out)
        for key in ("actors", "ranks") if in_process else ():
            if f"run.{key}" in overrides and getattr(settings.run, key) > 1:
                raise ConfigError(f"--in-process takes no further {key}: leave it or --{key} out")
        if settings.env.id:
            check_exists(settings.env)
            check_game(settings, Path(out) if out else None)
        if settings.evaluation.env:
            check_evaluated_env(settings.evaluation.applied_to(settings.env))
        check_trackers(settings.run.trackers)
    code = replace(code, carried=[*pickle_for_services(settings, bool(plugins), in_process)])

    server_access = ServerAccess(token, insecure, tls_cert, tls_key)
    client_access = ClientAccess(token)
    if tls_cert:
        client_access = ClientAccess(token, tls_ca or tls_cert, tls_name)
    server_access.check_listening(Address.parse(listen))
    # The port is chosen here, so that all the services can start at once.
    server = services.ServerLink(str(Address.parse(listen).check_free()), client_access)
    metrics_addresses = _metrics_addresses(metrics)

    with ExitStack() as stack:
        folder = stack.enter_context(open_run_folder("run", out, config, settings))
        stack.enter_context(cleaning_up_a_failed_start(folder))
        stack.enter_context(_telling_what_was_saved(folder, progress))
        earlier = newest_line(folder / run_folder.METRICS)
        earlier_seconds = _seconds_so_far(folder, earlier)
        new_lines = NewLines(folder / run_folder.METRICS) if callback else None
        display = None
        if progress:
            _introduce(settings, folder, server.address, earlier, in_process)
            display = stack.enter_context(Display(folder, settings.run.steps, in_process))
        start = run_as_processes
        if in_process:
            from millpond.launch.in_process import run_in_process as start  # It imports torch.
        run = LocalRun(
            settings,
            folder,
            code,
            server,
            server_access,
            metrics_addresses,
            threads=_learner_threads(settings),
            on_activity=display.note if display else lambda service, activity: None,
        )
        was_stopped = False
        for _ in stack.enter_context(start(run)):
            if display:
                display.refresh()
            if callback and new_lines:
                was_stopped = any(_says_stop(callback(line)) for line in new_lines.take())
            if was_stopped:
                break

    path = folder / run_folder.SUMMARY
    try:
        summary = json.loads(path.read_bytes())
        if was_stopped and summary["stopped_by"] == "interrupt":
            summary["stopped_by"] = "callback"
        summary["wall_seconds"] = time.monotonic() - started + earlier_seconds
        write_atomically(path, json.dumps(summary, indent=2).encode() + b"\n")
    except OSError as error:
        cause = why_unwritable(folder, error)
        raise MillpondError(f"the run has ended, but {path} cannot be updated: {cause}") from None
    return {**summary, "out": str(folder)}


def _id_of(env: object) -> str | None:
    if env is None or isinstance(env, str):
        return env
    if not callable(env):
        raise ConfigError(
            f"env is a {type(env).__name__}, but each lane needs an environment of its own: give "
            "a name, or a class or function that makes one, as in env=lambda: MyEnv(size=8)"
        )
    return name_for(env)


def _introduce(
    settings: Config, folder: Path, address: str, earlier: dict[str, Any] | None, in_process: bool
) -> None:
    """Prints what is about to run. `earlier` is the newest line of metrics of a resumed run."""
    source = settings.env.id
    if settings.run.is_offline:
        source = f'the dataset of table "{settings.learners[MAIN].table}"'
    print(f"{'Resuming' if earlier else 'Training'} on {source}, with a replay server at {address}")
    if in_process and max(settings.run.actors, settings.run.ranks) > 1:
        print("In this process it has one actor and one rank, where its config has more.")
    if settings.run.start_from and not earlier:
        print(f"It starts from the policy of {settings.run.start_from}.")
    if earlier and earlier["env_steps"] >= settings.run.steps:
        print("It has used up its steps: raise --steps to train further.")
    print(f"The policy and logs go to {folder}; Ctrl-C stops and saves.", flush=True)


def _says_stop(answer: object) -> bool:
    """Tells whether a callback returned False, Python's or NumPy's. None does not count."""
    return isinstance(answer, bool | np.bool_) and not answer


@contextmanager
def _telling_what_was_saved(folder: Path, progress: bool) -> Iterator[None]:
    """Turns an interrupt into `RunInterrupted`, and with `progress` lists the files saved."""
    before = _saved_files(folder)
    try:
        yield
    except KeyboardInterrupt:
        saved = [name for name, at in _saved_files(folder).items() if before.get(name) != at]
        if progress:
            with suppress(OSError):  # The stop may be that of a terminal which has closed.
                line = newest_line(folder / run_folder.METRICS)
                when = f"after {line['env_steps']:,} steps" if line else "before the first update"
                print(f"Stopped {when}. Saved in {folder}: {', '.join(saved) or 'nothing new'}.")
        raise RunInterrupted(folder) from None


def _saved_files(folder: Path) -> dict[str, int]:
    """Returns when each file was last written by a stop, by its name in the folder.

    A learner also saves as it goes. Only a stop writes its summary, once the rest is saved.
    """
    names = (run_folder.POLICY, run_folder.CHECKPOINT, run_folder.SUMMARY)
    files = [folder / name for name in names] + sorted(folder.glob(f"*/{run_folder.CHECKPOINT}"))
    written_with = {path: path.with_name(run_folder.SUMMARY) for path in files}
    written_with |= {p: p for p in sorted(folder.glob(f"{run_folder.SNAPSHOTS}/*.final.snapshot"))}
    return {
        str(path.relative_to(folder)): witness.stat().st_mtime_ns
        for path, witness in written_with.items()
        if path.exists() and witness.exists()
    }


def _seconds_so_far(folder: Path, newest: dict[str, Any] | None) -> float:
    """Returns the time that earlier commands spent on a run, given its newest line of metrics."""
    seconds: float = newest["wall_seconds"] if newest else 0.0
    with suppress(OSError, ValueError, LookupError, TypeError):  # A killed run has no summary.
        summary = json.loads((folder / run_folder.SUMMARY).read_bytes())
        seconds = max(seconds, summary["wall_seconds"])
    return seconds


def _learner_threads(settings: Config) -> int:
    """Divides among the learners the cores that the actors and the server leave."""
    taken = settings.run.actors * settings.actor.workers + 1
    spare = (cores() - taken) // (len(settings.learners) + settings.run.ranks - 1)
    return min(max(spare, 1), _MOST_LEARNER_THREADS)


def _metrics_addresses(metrics: str | None) -> Iterator[str | None]:
    """Gives each service the next port, or port 0 for all."""
    if metrics is None:
        return repeat(None)
    host, port = Address.parse(metrics, default_port=None)
    ports = count(port) if port else repeat(0)
    return (str(Address(host, each)) for each in ports)
