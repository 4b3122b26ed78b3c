"""The flags that commands share. Each has a variable: --until-return is MILLPOND_UNTIL_RETURN."""

from pathlib import Path
from typing import Annotated, Any

import typer

from millpond import sources


def flag(name: str, help: str, **options: Any) -> Any:
    variable = "MILLPOND_" + name.upper().replace("-", "_")
    return typer.Option(f"--{name}", help=help, envvar=variable, **options)


Config = Annotated[
    str,
    typer.Argument(help="A TOML file, or a preset's name.", envvar="MILLPOND_CONFIG"),
]
Env = Annotated[str | None, flag("env", "The environment's id (env.id).", metavar="ID")]
Actors = Annotated[
    str | None, flag("actors", "Actors that train starts (run.actors).", metavar="N")
]
Steps = Annotated[str | None, flag("steps", "Steps to train on (run.steps).", metavar="N")]
UntilReturn = Annotated[
    str | None,
    flag("until-return", "Stop once the last 100 episodes average this.", metavar="R"),
]
Seed = Annotated[str | None, flag("seed", "The run's seed (run.seed).", metavar="S")]
Set = Annotated[
    list[str] | None, flag("set", "Set any config key. Repeatable.", metavar="SECTION.KEY=VALUE")
]
Out = Annotated[Path | None, flag("out", "The run's folder.", metavar="DIR")]
Plugin = Annotated[
    list[str] | None,
    flag("plugin", "A module or file that registers your own code. Repeatable.", metavar="MODULE"),
]
Server = Annotated[str, flag("server", "The replay server.", metavar="HOST:PORT")]
Listen = Annotated[str, flag("listen", "Where the replay server listens.", metavar="HOST:PORT")]
Metrics = Annotated[str | None, flag("metrics", "Serve Prometheus metrics.", metavar="HOST:PORT")]
Token = Annotated[str | None, flag("token", "The replay server's secret.", metavar="TOKEN")]
Insecure = Annotated[bool, flag("insecure", "Listen beyond loopback with no token.")]
Json = Annotated[bool, flag("json", "Print JSON.")]


def overrides(context: typer.Context) -> dict[str, Any]:
    """The config keys that a command's flags and variables set. Flags beat variables."""
    from_variables: dict[str, Any] = {}
    from_flags: dict[str, Any] = {}
    for name in ("set_", *sources.SHORTCUTS):
        if not (value := context.params[name]):
            continue
        source = context.get_parameter_source(name)
        chosen = from_variables if source and source.name == "ENVIRONMENT" else from_flags
        if name == "env":
            chosen["env.id"] = value
        else:
            assignments = value if name == "set_" else [f"{sources.SHORTCUTS[name]}={value}"]
            chosen |= sources.parse_assignments(assignments)
    return from_variables | from_flags
