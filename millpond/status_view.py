"""A server's status, for a person."""

from collections.abc import Iterable, Iterator
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

MOST_ACTOR_ROWS = 30
SILENT_SECONDS = 10.0
_VERDICTS = {
    "actors": "the actors; add more",
    "learner": "the learner; more actors will not help",
    "server": "the replay server; send it fewer, larger chunks and batches",
    "credit": "credit, so each side waits for the other; raise {}",
    "none": "none",
}
_MORE_CREDIT = {"path": "max_lag, capacity or batch_size", "window": "tolerance"}


def show_status(status: dict[str, Any]) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    headings: tuple[str, ...] = (
        "table",
        "device",
        "fill",
        "ready",
        "inserted/s",
        "sampled/s",
        "dropped",
        "lag",
    )
    console.print(_grid(headings, map(_table_row, status["tables"].items())))
    if fleet := status["fleet"]:
        # In a fleet too long to list, the slowest are those worth seeing.
        shown = sorted(sorted(fleet, key=lambda name: fleet[name]["step_rate"])[:MOST_ACTOR_ROWS])
        headings = ("actor", "host", "lanes", "steps/s", "version", "idle", "now")
        console.print("", _grid(headings, (_actor_row(name, fleet[name]) for name in shown)))
        if hidden := len(fleet) - len(shown):
            console.print(f"and {hidden} faster ones; --json lists them all")
    console.print("", *_summary(status), sep="\n", soft_wrap=True)


def _grid(headings: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> Table:
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    grid.add_column(headings[0], overflow="fold")
    for heading in headings[1:]:
        grid.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        grid.add_row(*row)
    return grid


def _table_row(named: tuple[str, dict[str, Any]]) -> tuple[str, ...]:
    name, table = named
    dropped = sum(table["dropped_steps"].values())
    counts = table["ready_steps"], table["insert_rate"], table["sample_rate"], dropped
    fill, lag = f"{table['fill_ratio']:.0%}", f"{table['policy_lag']:.1f}"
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
    versions = (f"{name} at version {each}" for name, each in status["policy_versions"].items())
    yield f"policies: {', '.join(versions) or 'none yet'}"
    mean = "" if status["mean_return"] is None else f", mean return {status['mean_return']:.1f}"
    yield f"episodes: {status['episodes']:,}{mean}"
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
    for name, table in {} if status["finished"] else status["tables"].items():
        fed = any(name in actor["tables"] for actor in status["fleet"].values())
        actors = f"actors wait {table['writer_blocked_ratio']:.0%} of the time"
        learner = f"the learner waits {table['sampler_blocked_ratio']:.0%}"
        verdict = _VERDICTS[table["bottleneck"]].format(_MORE_CREDIT[table["kind"]])
        yield f"bottleneck of {name}: {verdict}"
        yield (
            f"  ({actors if fed else 'no actor is writing'}, "
            f"{learner if table['samplers'] else 'no learner is sampling'}, "
            f"and the server is {status['busy_ratio']:.0%} busy)"
        )
        if table["waiting_for"]:
            yield f"  {table['waiting_for']}"
