"""A server's status, for a person."""

from collections.abc import Iterable, Iterator
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from millpond_core.errors import escaped
from millpond_core.system.run_folder import WINS, describe_results, show_return

MOST_ACTOR_ROWS = 30
SILENT_SECONDS = 10.0
_VERDICTS = {
    "actors": "the actors; add more",
    "learner": "the learner; more actors will not help",
    "server": "the replay server; send it fewer, larger chunks and batches",
    "network": "the learner's link to the server; raise its prefetch, and {}",
    "credit": "credit, so each side waits for the other; raise {}",
    "none": "none",
}
_KEYS_FOR_MORE_CREDIT = {"path": "max_lag, capacity or batch_size", "window": "tolerance"}
_TABLE_HEADINGS = ("table", "device", "fill", "ready", "inserted/s", "sampled/s", "dropped", "lag")
_ACTOR_HEADINGS = ("actor", "host", "lanes", "steps/s", "version", "idle", "now")


def show_status(status: dict[str, Any]) -> None:
    """Prints a row for each table and each actor, and then a summary."""
    console = Console(highlight=False, markup=False, emoji=False)
    tables = (_table_row(name, table) for name, table in status["tables"].items())
    console.print(_grid(_TABLE_HEADINGS, tables))
    if fleet := status["fleet"]:
        # In a fleet too long to list, the slowest are those worth seeing.
        shown = sorted(sorted(fleet, key=lambda name: fleet[name]["step_rate"])[:MOST_ACTOR_ROWS])
        console.print("", _grid(_ACTOR_HEADINGS, (_actor_row(name, fleet[name]) for name in shown)))
        if hidden := len(fleet) - len(shown):
            console.print(f"and {hidden} faster ones; --json lists them all")
    console.print("", *map(escaped, _summary(status)), sep="\n", soft_wrap=True)


def _grid(headings: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> Table:
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    grid.add_column(headings[0], overflow="fold")
    for heading in headings[1:]:
        grid.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        grid.add_row(*map(escaped, row))
    return grid


def _table_row(name: str, table: dict[str, Any]) -> tuple[str, ...]:
    dropped = sum(table["dropped_steps"].values())
    counts = table["ready_steps"], table["insert_rate"], table["sample_rate"], dropped
    fill = f"{table['fill_ratio']:.0%}"
    lag = f"{table['policy_lag']:.1f}"
    return name, table["device"], fill, *(f"{count:,.0f}" for count in counts), lag


def _actor_row(name: str, actor: dict[str, Any]) -> tuple[str, ...]:
    doing = "stepping"
    if actor["waiting_for"]:
        doing = f"no {actor['waiting_for']}"
    elif actor["silent_seconds"] > SILENT_SECONDS:
        doing = f"silent {actor['silent_seconds']:.0f} s"
    counts = (f"{actor[key]:,.0f}" for key in ("lanes", "step_rate", "policy_version"))
    return name, actor["host"], *counts, f"{actor['blocked_ratio']:.0%}", doing


def _summary(status: dict[str, Any]) -> Iterator[str]:
    waits = [actor["waiting_for"] for actor in status["fleet"].values()]
    yield (
        f"actors: {status['actors']} connected, {waits.count('credit')} idle for lack of credit"
        + (f", {waits.count('room')} for lack of room" if "room" in waits else "")
    )
    # Servers from before shared memory lack these two keys.
    actors = sum(actor.get("shared_memory", 0) for actor in status["fleet"].values())
    samplers = sum(table.get("shared_memory_samplers", 0) for table in status["tables"].values())
    if actors or samplers:
        yield f"through shared memory: {actors} of the actors, and {samplers} of the samplers"
    if shards := status.get("shards"):
        states = (f"{address} {'up' if is_up else 'DOWN'}" for address, is_up in shards.items())
        yield f"shards: {', '.join(states)}"
        if unfed := [shard for shard, actors in status["actors_by_shard"].items() if not actors]:
            yield f"  no actor writes to {', '.join(unfed)}: one that is started now will"
    versions = (f"{name} at version {each}" for name, each in status["policy_versions"].items())
    yield f"policies: {', '.join(versions) or 'none yet'}"
    mean = status["mean_return"]
    mean = "" if mean is None or status["by_policy"] else f", mean return {show_return(mean)}"
    yield f"episodes: {status['episodes']:,}{mean}"
    for name, results in status["by_policy"].items():
        yield f"  {describe_results(name, results)}"
    if WINS in status["info"] and not status["by_policy"]:
        yield f"wins against the pool: {status['info'][WINS]:.0%}"
    for name, table in status["tables"].items():
        if fills := [
            f"{mark} {fill:.0%} full" for mark, fill in table["archive_fill_ratio"].items()
        ]:
            yield f"archives of {name}: {', '.join(fills)}"
    if (age := status["snapshot_age_seconds"]) is not None or status["failed_snapshots"]:
        newest = "none" if age is None else f"the newest is {age:,.0f} s old"
        yield f"snapshots: {newest}, and {status['failed_snapshots']} have failed"
    if failures := sum(actor["env_failures"] for actor in status["fleet"].values()):
        yield f"environments rebuilt after a failure: {failures:,}"
    yield f"run: {'finished' if status['finished'] else 'not finished'}"
    if not status["finished"]:
        yield from _bottlenecks(status)


def _bottlenecks(status: dict[str, Any]) -> Iterator[str]:
    for name, table in status["tables"].items():
        fed = any(name in actor["tables"] for actor in status["fleet"].values())
        actors = f"actors wait {table['writer_blocked_ratio']:.0%} of the time"
        learner = f"the learner waits {table['sampler_blocked_ratio']:.0%}"
        keys = _KEYS_FOR_MORE_CREDIT.get(table["kind"], "capacity")
        verdict = _VERDICTS[table["bottleneck"]].format(keys)
        yield f"bottleneck of {name}: {verdict}"
        yield (
            f"  ({actors if fed else 'no actor is writing'}, "
            f"{learner if table['samplers'] else 'no learner is sampling'}, "
            f"and the server is {status['busy_ratio']:.0%} busy)"
        )
        if table["waiting_for"]:
            yield f"  {table['waiting_for']}"
