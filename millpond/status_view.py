"""A server's status, for a person."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table


def show_status(status: dict[str, Any]) -> None:
    console = Console(highlight=False, markup=False)
    tables = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    tables.add_column("table", overflow="fold")
    for heading in ("device", "fill", "ready", "inserted", "sampled", "dropped", "lag"):
        tables.add_column(heading, justify="right", no_wrap=True)
    for name, table in status["tables"].items():
        counts = [table[f"{kind}_steps"] for kind in ("ready", "inserted", "sampled")]
        tables.add_row(
            name,
            table["device"],
            f"{table['fill_ratio']:.0%}",
            *(f"{count:,}" for count in (*counts, sum(table["dropped_steps"].values()))),
            f"{table['policy_lag']:.1f}",
        )
    console.print(tables)
    versions = [
        f"{name} at version {version}" for name, version in status["policy_versions"].items()
    ]
    mean = "" if status["mean_return"] is None else f", mean return {status['mean_return']:.1f}"
    console.print(f"\nactors: {status['actors']} connected, {status['waiting_actors']} waiting")
    console.print(f"policies: {', '.join(versions) or 'none yet'}")
    console.print(f"episodes: {status['episodes']:,}{mean}")
    console.print(f"run: {'finished' if status['finished'] else 'not finished'}")
