"""The `millpond` command. Each command imports what it needs, so that --help is quick."""

import json
import shlex
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from millpond.cli import dataset, flags
from millpond.cli.flags import flag
from millpond.cli.help import TrainCommand
from millpond.config import sources
from millpond.launch import process, services
from millpond.launch.plugin_record import missing_plugins, reminding_of_plugins
from millpond_actor.settings import MAX_EVALUATED_STEPS
from millpond_core.errors import ConfigError, suggest
from millpond_core.system.address import DEFAULT_ADDRESS
from millpond_core.system.run_folder import (
    BEST_POLICY,
    CONFIG,
    describe_info,
    folder_of,
    policy_file,
    show_return,
)
from millpond_core.system.settings import MAIN

_OUTCOMES = {
    "until_return": "Reached the target",
    "steps": "Used up the steps",
    "finish": "Another client finished the run",
}

app = typer.Typer(
    help="Distributed reinforcement learning for PyTorch: actors, a replay server and learners.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(dataset.app, name="dataset")


@app.command(cls=TrainCommand)
def train(
    context: typer.Context,
    config: flags.Config,
    env: flags.Env = None,
    actors: flags.Actors = None,
    ranks: flags.Ranks = None,
    steps: flags.Steps = None,
    until_return: flags.UntilReturn = None,
    seed: flags.Seed = None,
    start_from: flags.StartFrom = None,
    set_: flags.Set = None,
    out: flags.Out = None,
    plugin: flags.Plugin = None,
    library: flags.Library = None,
    listen: flags.Listen = services.ANY_LOCAL_PORT,
    token: flags.Token = None,
    token_file: flags.TokenFile = None,
    insecure: flags.Insecure = False,
    tls_cert: flags.TlsCert = None,
    tls_key: flags.TlsKey = None,
    tls_ca: flags.TlsCa = None,
    tls_name: flags.TlsName = None,
    metrics: flags.Metrics = None,
    in_process: Annotated[
        bool, flag("in-process", "Run everything in this process, for breakpoints and prints.")
    ] = False,
) -> None:
    """Train on this machine, with all three services.

    With --metrics, the server takes that port, and the learners and actors the following ones.
    """
    from millpond.launch import training

    try:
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
            in_process=in_process,
        )
    except training.RunInterrupted as interrupt:
        arguments = sys.argv[1:] + ([] if out else ["--out", str(interrupt.folder)])
        with suppress(OSError):  # The stop may be that of a terminal which has closed.
            print(f"Resume it: millpond {shlex.join(_without_token(arguments))}", flush=True)
        raise
    mean = summary["mean_return"]
    print(
        f"{_OUTCOMES[summary['stopped_by']]} after "
        f"{summary['env_steps']:,} steps and {summary['wall_seconds']:.1f} s"
        + ("." if mean is None else f", with a mean return of {show_return(mean)}.")
    )
    if logged := describe_info(summary):
        print(f"Recent means: {logged}.")
    if evaluation := summary.get("evaluation"):
        tally = "{wins} wins, {draws} draws, {losses} losses and " if "wins" in evaluation else ""
        print(
            f"The last evaluation had {tally.format(**evaluation)}a mean return of "
            f"{show_return(evaluation['mean_return'])}. "
            f"The best policy is {Path(summary['out'], BEST_POLICY)}."
        )
    own_code = "".join(f" --plugin {each}" for each in plugin or ())
    if library:
        own_code += f" --library {library}"
    saved = sources.read_saved(Path(summary["out"]))
    where = "" if saved["env"]["id"] else " --env ID"
    if "self_play" in saved:
        where += " --against random"
    print(f"Try it: millpond evaluate {summary['out']}{where}{own_code}")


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
    shard: Annotated[
        str | None, flag("shard", "Be server I of N that share a run, from 0.", metavar="I/N")
    ] = None,
    out: flags.Out = None,
    env: flags.Env = None,
    actors: flags.Actors = None,
    steps: flags.Steps = None,
    until_return: flags.UntilReturn = None,
    seed: flags.Seed = None,
    start_from: flags.StartFrom = None,
    set_: flags.Set = None,
    plugin: flags.Plugin = None,
) -> None:
    """Serve a config's tables until stopped.

    It takes all the flags of a config, so that the services can share them, but uses only the
    sections [tables] and [server]. With --out it keeps snapshots there.
    """
    services.replay_server(
        services.ConfigSource(config, flags.overrides(context)),
        flags.user_code(context),
        listen=listen,
        access=flags.server_access(context),
        metrics=metrics,
        health=health,
        shard=shard,
        out=out,
    )


@app.command()
def learner(
    context: typer.Context,
    config: flags.Config,
    server: flags.Server = DEFAULT_ADDRESS,
    token: flags.Token = None,
    token_file: flags.TokenFile = None,
    tls_ca: flags.TlsCa = None,
    tls_name: flags.TlsName = None,
    reconnect_timeout: flags.ReconnectTimeout = services.RECONNECT_SECONDS,
    name: Annotated[str, flag("name", "The NAME of the [learners.NAME] section to run.")] = MAIN,
    metrics: flags.Metrics = None,
    out: flags.Out = None,
    env: flags.Env = None,
    actors: flags.Actors = None,
    steps: flags.Steps = None,
    until_return: flags.UntilReturn = None,
    seed: flags.Seed = None,
    start_from: flags.StartFrom = None,
    set_: flags.Set = None,
    plugin: flags.Plugin = None,
    library: flags.Library = None,
) -> None:
    """Train from a server's batches, and publish the weights.

    Under torchrun, its processes are the ranks of one learner.

    With [evaluation], it needs the environment too, and so its --plugin or --library.
    """
    services.learner(
        services.ConfigSource(config, flags.overrides(context)),
        flags.user_code(context),
        name=name,
        server=services.ServerLink(server, flags.client_access(context), reconnect_timeout),
        metrics=metrics,
        out=out,
    )


@app.command()
def actor(
    context: typer.Context,
    server: flags.Server = DEFAULT_ADDRESS,
    token: flags.Token = None,
    token_file: flags.TokenFile = None,
    tls_ca: flags.TlsCa = None,
    tls_name: flags.TlsName = None,
    reconnect_timeout: flags.ReconnectTimeout = services.RECONNECT_SECONDS,
    lanes: Annotated[
        int | None, flag("lanes", "How many environments to step, in place of env.lanes.", min=1)
    ] = None,
    runner: flags.Runner = None,
    workers: flags.Workers = None,
    library: flags.Library = None,
    linger: Annotated[bool, flag("linger", "After the run, stay until the server stops.")] = False,
    metrics: flags.Metrics = None,
    plugin: flags.Plugin = None,
) -> None:
    """Join a run, and step its environment until it finishes."""
    services.actor(
        flags.user_code(context),
        server=services.ServerLink(server, flags.client_access(context), reconnect_timeout),
        metrics=metrics,
        lanes=lanes,
        changes=flags.actor_changes(context),
        linger=linger,
    )


@app.command()
def status(
    context: typer.Context,
    server: flags.Server = DEFAULT_ADDRESS,
    token: flags.Token = None,
    token_file: flags.TokenFile = None,
    tls_ca: flags.TlsCa = None,
    tls_name: flags.TlsName = None,
    as_json: flags.Json = False,
    plugin: flags.UnusedPlugin = None,
) -> None:
    """Show a replay server's tables, actors and policies."""
    process.prepare(threads=1)
    from millpond.cli.status_view import show_status

    with _client(server, context) as client:
        found = client.status()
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
    plugin: flags.UnusedPlugin = None,
) -> None:
    """Have a replay server take a snapshot, and print its path."""
    process.prepare(threads=1)
    with _client(server, context) as client:
        print(client.snapshot())


@app.command()
def evaluate(
    context: typer.Context,
    folder: flags.SavedPolicy,
    episodes: Annotated[int, flag("episodes", "How many episodes to play.", min=1)] = 20,
    seed: Annotated[int, flag("seed", "The seed of the episodes.", min=0, max=2**63 - 1)] = 0,
    against: Annotated[
        str | None,
        flag(
            "against", 'In a game, count wins over "random", a script or a run.', metavar="PLAYER"
        ),
    ] = None,
    stochastic: Annotated[bool, flag("stochastic", "Sample actions, as in training.")] = False,
    video: Annotated[
        Path | None, flag("video", "Save an episode as .gif, .webp or .mp4.", metavar="FILE")
    ] = None,
    max_steps: Annotated[
        int, flag("max-steps", "Cut an episode that has taken this many steps.", min=1)
    ] = MAX_EVALUATED_STEPS,
    lanes: Annotated[
        int | None, flag("lanes", "How many environments to step, in place of env.lanes.", min=1)
    ] = None,
    env: Annotated[
        str | None, typer.Option("--env", help="Play this environment instead.", metavar="ID")
    ] = None,
    set_: Annotated[
        list[str] | None,
        typer.Option("--set", help="Set a key of [env] or [actor].", metavar="SECTION.KEY=VALUE"),
    ] = None,
    as_json: flags.Json = False,
    plugin: flags.Plugin = None,
    library: flags.Library = None,
) -> None:
    """Play episodes with a saved policy."""
    process.prepare(threads=1)
    code = flags.user_code(context)
    # Without its plugin, an id may name another environment, so this is said even if all goes well.
    if reminder := missing_plugins(folder_of(folder), code):
        print(f"note: {reminder}", file=sys.stderr)
    code.load()
    from millpond.launch import evaluation

    given = {"env.id": env, "env.lanes": lanes}
    overrides = sources.parse_assignments(set_ or ()) | {k: v for k, v in given.items() if v}
    # A simulator may print as it starts, which must not get into the JSON.
    with redirect_stdout(sys.stderr):
        result = evaluation.evaluate(
            folder, episodes, seed, not stochastic, video, max_steps, overrides, against
        )
    print(json.dumps(result, indent=2) if as_json else evaluation.describe(result))


@app.command()
def export(
    context: typer.Context,
    source: flags.SavedPolicy,
    to: Annotated[Path, flag("to", "The file to write: .onnx or .pt2.", metavar="FILE")],
    plugin: flags.Plugin = None,
) -> None:
    """Write a policy's deterministic actions as a file that runs without Millpond."""
    process.prepare(threads=1)
    code = flags.user_code(context)
    code.load()
    from millpond_core.policies.files.export import export_policy
    from millpond_core.policies.files.policy_file import load_policy

    with reminding_of_plugins(folder_of(source), code):
        inputs, outputs = export_policy(load_policy(policy_file(source)), to)
    print(f"Wrote {to}. N is the size of a batch.")
    for side, tensors in (("input", inputs), ("output", outputs)):
        for name, tensor in tensors.items():
            shape = ", ".join(map(str, ["N", *tensor.shape[1:]]))
            print(f"  {side} {name}: {str(tensor.dtype).removeprefix('torch.')}[{shape}]")
    config = folder_of(source) / CONFIG
    if config.is_file() and sources.read(config).get("env", {}).get("wrappers"):
        print("The file lacks the run's env.wrappers: use it on the wrapped environment.")


@app.command()
def compare(
    folders: Annotated[list[Path], typer.Argument(help="Runs' folders.", metavar="RUN...")],
    metric: Annotated[
        str,
        flag("metric", "A key of metrics.jsonl, or evaluation.KEY.", metavar="KEY"),
    ] = "mean_return",
    to: Annotated[Path, flag("to", "The picture to write.", metavar="FILE.png")] = Path(
        "comparison.png"
    ),
    as_json: flags.Json = False,
    plugin: flags.UnusedPlugin = None,
) -> None:
    """Print a table of runs, and draw their curves.

    Runs that differ only in seed are shown as one, with their mean and standard deviation.
    """
    process.prepare(threads=1)
    from rich.console import Console

    from millpond.launch import comparison

    if to.suffix != ".png":
        raise ConfigError(f"the picture is a PNG, so its name must end in .png, unlike {to}")
    groups = comparison.read_groups(folders, metric)
    rows = comparison.summarize(groups, metric)
    try:
        to.write_bytes(comparison.draw(groups, metric))
    except OSError as error:
        raise ConfigError(f"cannot write {to}: {error.strerror}") from None
    if as_json:
        print(json.dumps(rows, indent=2))
    else:
        Console(highlight=False, markup=False, emoji=False).print(comparison.as_table(rows))
        print(f"The curves are in {to}.")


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
    lanes: Annotated[
        int, flag("lanes", "How many environments to step. A config has its own env.lanes.", min=1)
    ] = 8,
    length: Annotated[int, flag("length", "How many steps to take in each.", min=1)] = 1000,
    runner: flags.Runner = None,
    workers: flags.Workers = None,
    set_: flags.Set = None,
    as_json: flags.Json = False,
    plugin: flags.Plugin = None,
    library: flags.Library = None,
) -> None:
    """Try an environment, and say what is wrong with it."""
    process.prepare(threads=1)
    library_id = flags.user_code(context).load()
    target = target or library_id
    if not target:
        raise ConfigError("check-env needs an environment's id, a config, or --library")
    from millpond.cli import env_report

    changes = {f"actor.{key}": value for key, value in flags.actor_changes(context).items()}
    overrides = sources.parse_assignments(set_ or ()) | changes
    if flags.is_given(context, "lanes"):
        overrides["env.lanes"] = lanes
    elif not env_report.is_config(target):
        overrides.setdefault("env.lanes", lanes)
    with redirect_stdout(sys.stderr):
        report = env_report.try_env(target, overrides, length)
    print(json.dumps(report, indent=2) if as_json else env_report.describe(report))
    raise typer.Exit(process.EXIT_FAILURE if report["problems"] else 0)


@app.command()
def header(plugin: flags.UnusedPlugin = None) -> None:
    """Print millpond.h, for a simulator in C or C++."""
    from millpond_actor.adapters.library import HEADER

    print(HEADER.read_text(), end="")


@app.command()
def presets(
    context: typer.Context,
    name: Annotated[str | None, typer.Argument(help="Print this preset, to edit it.")] = None,
    plugin: flags.Plugin = None,
) -> None:
    """List the presets, or print one."""
    process.prepare(threads=1)
    flags.user_code(context).load()
    known = sources.presets()
    if name is None:
        for each, text in known.items():
            print(f"{each:<20}{text.splitlines()[0].removeprefix('# ')}")
    elif name in known:
        print(known[name], end="")
    else:
        raise ConfigError(f'unknown preset "{name}"{suggest(name, known)}')


def _without_token(arguments: list[str]) -> Iterator[str]:
    """Yields a command's arguments with TOKEN in place of the secret."""
    for before, argument in zip(["", *arguments], arguments, strict=False):
        if before == "--token":
            yield "TOKEN"
        else:
            yield "--token=TOKEN" if argument.startswith("--token=") else argument


def _client(server: str, context: typer.Context) -> Any:
    """Returns a client that gives up quickly, for a command that asks one thing."""
    from millpond_core.client.client import Client

    access = vars(flags.client_access(context))
    return Client(server, **access, connect_timeout=3, reconnect_timeout=0)


def main() -> None:
    process.run_to_exit(lambda: app(prog_name="millpond"))
