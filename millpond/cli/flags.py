"""The flags that commands share. Each has a variable: --until-return is MILLPOND_UNTIL_RETURN."""

from pathlib import Path
from typing import Annotated, Any

import typer

from millpond.config import sources
from millpond.launch.user_code import UserCode
from millpond_core.errors import ConfigError
from millpond_core.system.access import ClientAccess, ServerAccess, read_token


def flag(name: str, help: str, **options: Any) -> Any:
    """Declares --NAME, which can also be set by the variable MILLPOND_NAME."""
    if "min" in options:
        options.setdefault("metavar", "N")
    variable = "MILLPOND_" + name.upper().replace("-", "_")
    return typer.Option(f"--{name}", help=help, envvar=variable, **options)


Config = Annotated[
    str,
    typer.Argument(help="A TOML file, or a preset's name.", envvar="MILLPOND_CONFIG"),
]
Env = Annotated[str | None, flag("env", "The environment's id (env.id).", metavar="ID")]
Actors = Annotated[
    str | None,
    flag("actors", "How many actors train starts; 0 trains offline (run.actors).", metavar="N"),
]
Ranks = Annotated[
    str | None,
    flag("ranks", "How many processes share the learner's work (run.ranks).", metavar="N"),
]
Steps = Annotated[
    str | None, flag("steps", "How many environment steps to train on (run.steps).", metavar="N")
]
UntilReturn = Annotated[
    str | None,
    flag("until-return", "Stop once the last 100 episodes have this mean return.", metavar="R"),
]
Seed = Annotated[str | None, flag("seed", "The run's seed (run.seed).", metavar="S")]
StartFrom = Annotated[
    str | None,
    flag("from", "Start a new run from this policy (run.start_from).", metavar="RUN_OR_FILE"),
]
SavedPolicy = Annotated[
    Path, typer.Argument(help="A run's folder, or a policy's file.", metavar="RUN_OR_FILE")
]
Set = Annotated[
    list[str] | None, flag("set", "Set any config key. Repeatable.", metavar="SECTION.KEY=VALUE")
]
Out = Annotated[
    Path | None, flag("out", "The run's folder. A run that it holds is resumed.", metavar="DIR")
]
Plugin = Annotated[
    list[str] | None,
    flag("plugin", "A module or file that registers your own code. Repeatable.", metavar="MODULE"),
]
UnusedPlugin = Annotated[
    list[str] | None,
    flag("plugin", "Every command takes this; this one ignores it.", metavar="MODULE"),
]
Library = Annotated[
    Path | None,
    flag("library", "A simulator's shared library, built against millpond.h.", metavar="FILE"),
]
Runner = Annotated[
    str | None,
    flag(
        "runner",
        "How to step the environments: sequential, threads or processes (actor.runner).",
        metavar="NAME",
    ),
]
Workers = Annotated[
    int | None, flag("workers", "How many threads or processes step them (actor.workers).", min=1)
]
Server = Annotated[
    str,
    flag(
        "server", "The replay server's address, or its shards', with commas.", metavar="HOST:PORT"
    ),
]
Listen = Annotated[str, flag("listen", "Where the replay server listens.", metavar="HOST:PORT")]
Metrics = Annotated[
    str | None, flag("metrics", "Serve Prometheus metrics here.", metavar="HOST:PORT")
]
Token = Annotated[str | None, flag("token", "The replay server's secret.", metavar="TOKEN")]
TokenFile = Annotated[
    Path | None, flag("token-file", "Read the token from this file.", metavar="FILE")
]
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
    float,
    flag(
        "reconnect-timeout",
        "Give up once the server has been away this long.",
        metavar="SECONDS",
        min=0,
    ),
]
Insecure = Annotated[bool, flag("insecure", "Let anyone connect with no token.")]
Json = Annotated[bool, flag("json", "Print JSON.")]


def overrides(context: typer.Context) -> dict[str, Any]:
    """Returns the config keys that a command's flags and variables set. Flags beat variables."""
    from_variables: dict[str, Any] = {}
    from_flags: dict[str, Any] = {}
    for name in ("set_", *sources.SHORTCUTS):
        if not (value := context.params.get(name)):
            continue
        chosen = from_variables if _is_from_a_variable(context, name) else from_flags
        if name in ("env", "start_from"):  # These are text, whatever they look like.
            chosen[sources.SHORTCUTS[name]] = value
        else:
            assignments = value if name == "set_" else [f"{sources.SHORTCUTS[name]}={value}"]
            chosen |= sources.parse_assignments(assignments)
    return from_variables | from_flags


def actor_changes(context: typer.Context) -> dict[str, Any]:
    """Returns the keys of [actor] that this machine's flags set."""
    changes = {key: context.params[key] for key in ("runner", "workers") if context.params[key]}
    return {"workers": 1} | changes if changes.get("runner") == "sequential" else changes


def user_code(context: typer.Context) -> UserCode:
    return UserCode(context.params["plugin"] or (), context.params.get("library"))


def server_access(context: typer.Context) -> ServerAccess:
    given = context.params
    return ServerAccess(_token(context), given["insecure"], given["tls_cert"], given["tls_key"])


def client_access(context: typer.Context) -> ClientAccess:
    return ClientAccess(_token(context), context.params["tls_ca"], context.params["tls_name"])


def _token(context: typer.Context) -> str | None:
    """Returns the token from --token or --token-file. A flag beats the other one's variable."""
    token: str | None = context.params["token"]
    if not (file := context.params["token_file"]):
        return token
    if token:
        file_is_from_a_variable = _is_from_a_variable(context, "token_file")
        if file_is_from_a_variable == _is_from_a_variable(context, "token"):
            raise ConfigError("there is both a token and a token file: give only one")
        if file_is_from_a_variable:
            return token
    return read_token(Path(file))


def is_given(context: typer.Context, name: str) -> bool:
    """Tells whether a flag or its variable was set, even if only to the default."""
    source = context.get_parameter_source(name)
    return source is not None and source.name != "DEFAULT"


def _is_from_a_variable(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name == "ENVIRONMENT"
