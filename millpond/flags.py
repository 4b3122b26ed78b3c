"""The flags that commands share. Each has a variable: --until-return is MILLPOND_UNTIL_RETURN."""

from pathlib import Path
from typing import Annotated, Any

import typer

from millpond import sources
from millpond_core.access import ClientAccess, ServerAccess, read_token
from millpond_core.errors import ConfigError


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
Library = Annotated[
    Path | None, flag("library", "A simulator built against millpond.h.", metavar="FILE")
]
Runner = Annotated[
    str | None,
    flag("runner", "sequential, threads or processes, if not actor.runner.", metavar="NAME"),
]
Workers = Annotated[int | None, flag("workers", "Threads or processes of the runner.", min=1)]
Server = Annotated[str, flag("server", "The replay server.", metavar="HOST:PORT")]
Listen = Annotated[str, flag("listen", "Where the replay server listens.", metavar="HOST:PORT")]
Metrics = Annotated[str | None, flag("metrics", "Serve Prometheus metrics.", metavar="HOST:PORT")]
Token = Annotated[str | None, flag("token", "The replay server's secret.", metavar="TOKEN")]
TokenFile = Annotated[Path | None, flag("token-file", "Read the token here.", metavar="FILE")]
TlsCert = Annotated[
    Path | None, flag("tls-cert", "Serve TLS with this certificate (PEM).", metavar="FILE")
]
TlsKey = Annotated[Path | None, flag("tls-key", "That certificate's key (PEM).", metavar="FILE")]
TlsCa = Annotated[
    Path | None, flag("tls-ca", "Connect by TLS, trusting these certificates.", metavar="FILE")
]
TlsName = Annotated[
    str | None,
    flag("tls-name", "The name in the server's certificate, if not its host.", metavar="NAME"),
]
ReconnectTimeout = Annotated[
    float, flag("reconnect-timeout", "Give up on the server after this.", metavar="SECONDS", min=0)
]
RECONNECT_SECONDS = 600.0
Insecure = Annotated[bool, flag("insecure", "Listen beyond loopback with no token.")]
Json = Annotated[bool, flag("json", "Print JSON.")]


def overrides(context: typer.Context) -> dict[str, Any]:
    """The config keys that a command's flags and variables set. Flags beat variables."""
    from_variables: dict[str, Any] = {}
    from_flags: dict[str, Any] = {}
    for name in ("set_", *sources.SHORTCUTS):
        if not (value := context.params[name]):
            continue
        chosen = from_variables if _is_from_a_variable(context, name) else from_flags
        if name == "env":
            chosen["env.id"] = value
        else:
            assignments = value if name == "set_" else [f"{sources.SHORTCUTS[name]}={value}"]
            chosen |= sources.parse_assignments(assignments)
    return from_variables | from_flags


def actor_changes(context: typer.Context) -> dict[str, Any]:
    """The keys of [actor] that this machine's flags set."""
    changes = {key: context.params[key] for key in ("runner", "workers") if context.params[key]}
    return {"workers": 1} | changes if changes.get("runner") == "sequential" else changes


def server_access(context: typer.Context) -> ServerAccess:
    given = context.params
    return ServerAccess(_token(context), given["insecure"], given["tls_cert"], given["tls_key"])


def client_access(context: typer.Context) -> ClientAccess:
    return ClientAccess(_token(context), context.params["tls_ca"], context.params["tls_name"])


def _token(context: typer.Context) -> str | None:
    token: str | None = context.params["token"]
    if not (file := context.params["token_file"]):
        return token
    if token:
        by_variable = [_is_from_a_variable(context, name) for name in ("token", "token_file")]
        if by_variable[0] == by_variable[1]:
            raise ConfigError("there is both a token and a token file: give only one")
        if by_variable[1]:
            return token
    return read_token(Path(file))


def _is_from_a_variable(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name == "ENVIRONMENT"
