"""The `millpond` command. Each command imports what it needs, so that --help is quick."""

import json
import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from millpond import flags, process, sources
from millpond.flags import flag
from millpond_core.address import DEFAULT_ADDRESS
from millpond_core.errors import ConfigError, MillpondError, ServerUnavailableError, suggest

app = typer.Typer(
    help="Distributed reinforcement learning for PyTorch: actors, a replay server and learners.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command()
def train(
    context: typer.Context,
    config: flags.Config,
    env: flags.Env = None,
    actors: flags.Actors = None,
    steps: flags.Steps = None,
    until_return: flags.UntilReturn = None,
    seed: flags.Seed = None,
    set_: flags.Set = None,
    out: flags.Out = None,
    plugin: flags.Plugin = None,
    library: flags.Library = None,
    listen: flags.Listen = "127.0.0.1:0",
    token: flags.Token = None,
    token_file: flags.TokenFile = None,
    insecure: flags.Insecure = False,
    tls_cert: flags.TlsCert = None,
    tls_key: flags.TlsKey = None,
    tls_ca: flags.TlsCa = None,
    tls_name: flags.TlsName = None,
    metrics: flags.Metrics = None,
) -> None:
    """Train on this machine, with all three services."""
    from millpond import training

    summary = training.train(
        config,
        overrides=flags.overrides(context),
        out=out,
        plugins=plugin or (),
        library=library,
        listen=listen,
        **vars(flags.server_access(context)),
        tls_ca=tls_ca,
        tls_name=tls_name,
        metrics=metrics,
    )
    mean, reached = summary["mean_return"], summary["stopped_by"] == "until_return"
    print(
        f"{'Reached the target' if reached else 'Used up the steps'} after "
        f"{summary['env_steps']:,} steps and {summary['wall_seconds']:.1f} s"
        + ("." if mean is None else f", with a mean return of {mean:.1f}.")
    )
    plugins = "".join(f" --plugin {each}" for each in plugin or ())
    plugins += f" --library {library}" if library else ""
    print(f"Try it: millpond evaluate {summary['out']}{plugins}")


@app.command()
def replay_server(
    context: typer.Context,
    config: flags.Config,
    listen: flags.Listen = DEFAULT_ADDRESS,
    token: flags.Token = None,
    token_file: flags.TokenFile = None,
    insecure: flags.Insecure = False,
    tls_cert: flags.TlsCert = None,
    tls_key: flags.TlsKey = None,
    metrics: flags.Metrics = None,
    health: Annotated[
        str | None, flag("health", "Also answer health checks, without TLS.", metavar="HOST:PORT")
    ] = None,
    out: flags.Out = None,
    env: flags.Env = None,
    actors: flags.Actors = None,
    steps: flags.Steps = None,
    until_return: flags.UntilReturn = None,
    seed: flags.Seed = None,
    set_: flags.Set = None,
    plugin: flags.Plugin = None,
) -> None:
    """Serve a config's tables until stopped."""
    _prepare(plugin, threads=1)
    from millpond import services

    sections = sources.read(config, flags.overrides(context))
    services.replay_server(sections, listen, flags.server_access(context), metrics, health, out)


@app.command()
def learner(
    context: typer.Context,
    config: flags.Config,
    server: flags.Server = DEFAULT_ADDRESS,
    token: flags.Token = None,
    token_file: flags.TokenFile = None,
    tls_ca: flags.TlsCa = None,
    tls_name: flags.TlsName = None,
    reconnect_timeout: flags.ReconnectTimeout = flags.RECONNECT_SECONDS,
    name: Annotated[str, flag("name", "Which [learners.NAME] this is.")] = "main",
    metrics: flags.Metrics = None,
    out: flags.Out = None,
    env: flags.Env = None,
    actors: flags.Actors = None,
    steps: flags.Steps = None,
    until_return: flags.UntilReturn = None,
    seed: flags.Seed = None,
    set_: flags.Set = None,
    plugin: flags.Plugin = None,
) -> None:
    """Train from a server's batches, and publish the weights."""
    _prepare(plugin, threads=None)
    from millpond import services
    from millpond.config import Config

    settings = Config.parse(sources.read(config, flags.overrides(context)))
    joining = services.Joining(server, flags.client_access(context), reconnect_timeout, metrics)
    services.learner(config, settings, name, joining, out)


@app.command()
def actor(
    context: typer.Context,
    server: flags.Server = DEFAULT_ADDRESS,
    token: flags.Token = None,
    token_file: flags.TokenFile = None,
    tls_ca: flags.TlsCa = None,
    tls_name: flags.TlsName = None,
    reconnect_timeout: flags.ReconnectTimeout = flags.RECONNECT_SECONDS,
    lanes: Annotated[int | None, flag("lanes", "Environments, if not env.lanes.", min=1)] = None,
    runner: flags.Runner = None,
    workers: flags.Workers = None,
    library: flags.Library = None,
    linger: Annotated[bool, flag("linger", "After the run, stay until the server stops.")] = False,
    metrics: flags.Metrics = None,
    plugin: flags.Plugin = None,
) -> None:
    """Join a run, and step its environment until it finishes."""
    from millpond import keeper

    process.prepare(threads=1)
    pulse = keeper.keep()
    _prepare(plugin, threads=1, library=library)
    from millpond import services

    joining = services.Joining(server, flags.client_access(context), reconnect_timeout, metrics)
    services.actor(joining, lanes, flags.actor_changes(context), linger, pulse)


@app.command()
def status(
    context: typer.Context,
    server: flags.Server = DEFAULT_ADDRESS,
    token: flags.Token = None,
    token_file: flags.TokenFile = None,
    tls_ca: flags.TlsCa = None,
    tls_name: flags.TlsName = None,
    as_json: flags.Json = False,
    plugin: flags.Plugin = None,
) -> None:
    """Show a replay server's tables, actors and policies."""
    _prepare(None, threads=1)  # it has no use for plugins, which may be slow to import
    from millpond.status_view import show_status

    with _connection(server, context) as connection:
        found = connection.status()
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        show_status(found)


@app.command()
def snapshot(
    context: typer.Context,
    server: flags.Server = DEFAULT_ADDRESS,
    token: flags.Token = None,
    token_file: flags.TokenFile = None,
    tls_ca: flags.TlsCa = None,
    tls_name: flags.TlsName = None,
    plugin: flags.Plugin = None,
) -> None:
    """Have a replay server take a snapshot now, and print its path there."""
    _prepare(None, threads=1)
    with _connection(server, context) as connection:
        print(connection.take_snapshot())


@app.command()
def evaluate(
    folder: Annotated[Path, typer.Argument(help="A run's folder.", metavar="DIR")],
    episodes: Annotated[int, flag("episodes", "Episodes to play.", min=1)] = 20,
    seed: Annotated[int, flag("seed", "Seeds the episodes.", min=0, max=2**63 - 1)] = 0,
    stochastic: Annotated[bool, flag("stochastic", "Draw actions, as in training.")] = False,
    video: Annotated[
        Path | None, flag("video", "Save an episode as .gif, .webp or .mp4.", metavar="FILE")
    ] = None,
    as_json: flags.Json = False,
    plugin: flags.Plugin = None,
    library: flags.Library = None,
) -> None:
    """Play episodes with a run's policy."""
    _prepare(plugin, threads=1, library=library)
    from millpond import services

    result = services.evaluate(folder, episodes, seed, not stochastic, video)
    text = (
        "mean return {mean_return:.1f} (deviation {std_return:.1f}, from {min_return:.1f} to "
        "{max_return:.1f}) over {episodes} episodes of {mean_length:.0f} steps on average"
    )
    print(json.dumps(result, indent=2) if as_json else text.format(**result))


@app.command()
def check_env(
    context: typer.Context,
    target: Annotated[
        str | None,
        typer.Argument(
            help="An environment's id, a TOML file or a preset; by default the library's id.",
            metavar="ID|CONFIG",
        ),
    ] = None,
    lanes: Annotated[int, flag("lanes", "Environments to step.", min=1)] = 8,
    length: Annotated[int, flag("length", "Steps of each lane.", min=1)] = 1000,
    runner: flags.Runner = None,
    workers: flags.Workers = None,
    set_: flags.Set = None,
    as_json: flags.Json = False,
    plugin: flags.Plugin = None,
    library: flags.Library = None,
) -> None:
    """Try an environment, and say what it is and what is wrong with it."""
    in_library = _prepare(plugin, threads=1, library=library)
    if not (target := target or in_library):
        raise ConfigError("check-env needs an environment's id, a config, or --library")
    from millpond import env_report

    changes = {f"actor.{key}": value for key, value in flags.actor_changes(context).items()}
    overrides = sources.parse_assignments(set_ or ()) | changes | {"env.lanes": lanes}
    report = env_report.try_env(target, overrides, length)
    print(json.dumps(report, indent=2) if as_json else env_report.describe(report))
    raise typer.Exit(process.EXIT_FAILURE if report["problems"] else 0)


@app.command()
def header(plugin: flags.Plugin = None) -> None:
    """Print millpond.h, for a simulator in C or C++."""
    from millpond_actor.vectors.library import HEADER

    print(HEADER.read_text(), end="")


@app.command()
def presets(
    name: Annotated[str | None, typer.Argument(help="Print this one, to edit it.")] = None,
    plugin: flags.Plugin = None,
) -> None:
    """List the presets, or print one."""
    _prepare(plugin, threads=1)
    known = sources.presets()
    if name is None:
        for each, text in known.items():
            print(f"{each:<20}{text.splitlines()[0].removeprefix('# ')}")
    elif name in known:
        print(known[name], end="")
    else:
        raise ConfigError(f'unknown preset "{name}"{suggest(name, known)}')


def _connection(server: str, context: typer.Context) -> "closing[Any]":
    from millpond_core.client.connection import Connection

    return closing(Connection(server, flags.client_access(context), connect_timeout=3))


def _prepare(
    plugins: list[str] | None, threads: int | None, library: Path | None = None
) -> str | None:
    """Returns the id of the library's environment."""
    process.prepare(threads)
    from millpond_core.plugins import load_plugins

    load_plugins(plugins or ())
    if library is None:
        return None
    from millpond_actor.environments import register_library

    return register_library(library)


def main() -> None:
    process.stop_on_signals()
    try:
        app(prog_name="millpond")
    except MillpondError as error:
        print(*getattr(error, "__notes__", ()), f"error: {error}", sep="\n", file=sys.stderr)
        codes = {ConfigError: process.EXIT_CONFIG, ServerUnavailableError: process.EXIT_NO_SERVER}
        sys.exit(codes.get(type(error), process.EXIT_FAILURE))
