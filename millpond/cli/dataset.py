"""The commands under `millpond dataset`."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from millpond.cli import flags
from millpond.cli.flags import flag
from millpond.launch import process
from millpond_core.errors import ConfigError
from millpond_core.system.address import DEFAULT_ADDRESS

if TYPE_CHECKING:
    from millpond.datasets.export import ExportedTable
    from millpond_core.client.run import RunClient
    from millpond_core.data.batch import Batch

app = typer.Typer(help="Work with Minari datasets.", no_args_is_help=True, rich_markup_mode=None)


@app.command()
def export(
    context: typer.Context,
    to: Annotated[
        str, flag("to", "A Minari id such as robot/grasps-v0, or a folder.", metavar="ID|FOLDER")
    ],
    run: Annotated[
        Path | None,
        typer.Argument(
            help="A run's folder or a snapshot; by default the server.", metavar="[RUN]"
        ),
    ] = None,
    table: Annotated[
        str | None, flag("table", "The window table, if there are several.", metavar="NAME")
    ] = None,
    env: Annotated[
        str | None,
        typer.Option("--env", help="Take the spaces from this Gymnasium id.", metavar="ID"),
    ] = None,
    server: flags.Server = DEFAULT_ADDRESS,
    token: flags.Token = None,
    token_file: flags.TokenFile = None,
    tls_ca: flags.TlsCa = None,
    tls_name: flags.TlsName = None,
    plugin: flags.Plugin = None,
) -> None:
    """Write a window table's episodes as a Minari dataset."""
    process.prepare(threads=1)
    flags.user_code(context).load()
    if run and flags.is_given(context, "server"):
        raise ConfigError("give a run's folder or --server, not both")
    from millpond.datasets.export import export as write
    from millpond_core.client.run import RunClient

    with ExitStack() as stack:
        if run:
            source = _in_a_snapshot(run, table)
        else:
            access = vars(flags.client_access(context))
            client = RunClient(server, **access, connect_timeout=3, reconnect_timeout=0)
            source = _on_a_server(stack.enter_context(client), table)
        written = write(source, to, env)
    print(f"Wrote {written.steps:,} steps in {written.episodes:,} episodes to {written.folder}.")
    if written.left_out:
        print(f"A dataset has no place for {', '.join(written.left_out)}.")


def _in_a_snapshot(run: Path, table: str | None) -> "ExportedTable":
    from millpond.datasets.export import ExportedTable, choose_table
    from millpond.snapshots import find_snapshot, open_snapshot
    from millpond_replay.snapshots.contents import read_run

    files = [find_snapshot(each) for each in sorted(run.glob("shard-*")) or [run]]
    shards = [open_snapshot(each) for each in files]
    name = choose_table(table, {n: t.describe()["settings"]["kind"] for n, t in shards[0].items()})
    described = [each[name].describe() for each in shards]

    def episodes(fields: list[str]) -> "Iterator[Batch]":
        return chain.from_iterable(each[name].episodes(fields=fields) for each in shards)

    fullest = max(described, key=lambda each: each["spec"] is not None)
    return ExportedTable(name, fullest, episodes, max(read_run(each).spaces for each in files))


def _on_a_server(client: "RunClient", table: str | None) -> "ExportedTable":
    from millpond.datasets.export import ExportedTable, choose_table

    name = choose_table(table, {n: each["kind"] for n, each in client.totals()["tables"].items()})
    return ExportedTable(
        name, client.describe(name), partial(client.episodes, name), client.run().spaces
    )
