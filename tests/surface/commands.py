"""Facts about the commands, and about what they print and write: presets, header and config."""

import contextlib
import io
import json
import re
import socket
import tomllib
from typing import NamedTuple

import pytest
import tomli_w
import typer.main

import millpond
from millpond.cli import app
from surface import requirement

WINDOWS = {"windows": {"kind": "window"}}
# Between them these name every table kind, algorithm, policy kind and scorer, and little else.
SPARSE_CONFIGS = [
    {},
    {"learners": {"main": {"algorithm": "impala"}}, "tables": {"paths": {}}},
    {
        "learners": {"main": {"algorithm": "reinforce"}},
        "tables": {"paths": {"whole_episodes": True}},
    },
    {"learners": {"main": {"algorithm": "dqn"}}, "tables": WINDOWS},
    {
        "learners": {"main": {"algorithm": "sac"}, "world": {"algorithm": "world-model"}},
        "tables": WINDOWS
        | {
            "by_events": {"kind": "window", "scorer": {"kind": "events"}},
            "by_contacts": {"kind": "window", "scorer": {"kind": "contact", "contacts": "feet"}},
            "by_forces": {"kind": "window", "scorer": {"kind": "contact", "forces": "feet"}},
        },
    },
]


class Config(NamedTuple):
    given: dict
    written: dict  # the run's config.toml, which has every default written out


def output_of(*arguments):
    """Runs a command in this process, and returns what it printed."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        app([*map(str, arguments)], standalone_mode=False)
    return output.getvalue()


def command_facts():
    for name, command in typer.main.get_command(app).commands.items():
        subject = f"command {name}"
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        labelled = [(f"argument {place}", each) for place, each in enumerate(arguments, 1)]
        for each in command.params:
            if each.param_type_name == "option":
                labelled += [(flag, each) for flag in each.opts]
        yield requirement(subject, [label for label, each in labelled if each.required])
        for label, parameter in labelled:
            yield from _parameter_facts(f"{subject} {label}", parameter)


def _parameter_facts(subject, parameter):
    yield f"{subject} {'is a switch' if getattr(parameter, 'is_flag', False) else 'takes a value'}"
    if parameter.multiple:
        yield f"{subject} may be repeated"
    if parameter.default is not None:
        yield f"{subject} defaults to {parameter.default!r}"
    variables = [parameter.envvar] if isinstance(parameter.envvar, str) else parameter.envvar
    for variable in variables or ():
        yield f"{subject} has the variable {variable}"


def preset_facts():
    for line in output_of("presets").splitlines():
        yield f"preset {line.split()[0]}"


def header_facts():
    text = re.sub(r"/\*.*?\*/|//[^\n]*", "", output_of("header"), flags=re.DOTALL)
    for name, value in re.findall(r"^#define (\w+) +(\S.*?) *$", text, flags=re.MULTILINE):
        yield f"header define {name} {value}"
    text = " ".join(re.sub(r"^#.*", "", text, flags=re.MULTILINE).split())
    for body in re.findall(r"enum \w* ?\{(.*?)\}", text):
        yield from _enum_facts(body)
    for body, name in re.findall(r"typedef struct \w* ?\{(.*?)\} (\w+);", text):
        for place, member in enumerate(_struct_members(body), 1):
            yield f"header struct {name} member {place}: {member}"
    for function in re.findall(r"\w[\w *]*\bmillpond_\w+\(.*?\);", text):
        yield f"header function {function}"


def _enum_facts(body):
    value = -1
    for name, stated in re.findall(r"(\w+)(?: = (\w+))?", body):
        value = int(stated, 0) if stated else value + 1
        yield f"header enum {name} = {value}"


def _struct_members(body):
    """Yields one declaration for each member, so `int a, b;` gives `int a` and `int b`."""
    for declaration in body.split(";")[:-1]:
        first, *others = (part.strip() for part in declaration.split(","))
        yield first
        for other in others:
            yield f"{first.rpartition(' ')[0]} {other}"


def written_configs(folder):
    """Has a learner write out each sparse config, which it does before it looks for its server."""
    folder.mkdir()
    configs = []
    with socket.socket() as no_server:
        no_server.bind(("127.0.0.1", 0))
        joining = f"--server=127.0.0.1:{no_server.getsockname()[1]}", "--reconnect-timeout=0"
        for number, sections in enumerate(SPARSE_CONFIGS):
            given = {"env": {"id": "CartPole-v1"}} | sections
            source = folder / f"{number}.toml"
            source.write_text(tomli_w.dumps(given))
            out = folder / str(number)
            with pytest.raises(millpond.ServerUnavailableError):
                output_of("learner", source, "--out", out, *joining)
            configs.append(Config(given, tomllib.loads((out / "config.toml").read_text())))
    return configs


def config_facts(configs):
    for given, written in configs:
        for name, section in written.items():
            if isinstance(section, dict) and name not in ("policy", "tables", "learners"):
                yield from _key_facts(f"[{name}]", section, given.get(name, {}))

        policy = written["policy"]
        algorithm = written["learners"]["main"]["algorithm"]
        yield from _key_facts(f"[policy] of kind {policy['kind']}", policy, {"kind"})
        yield f"config [policy] kind defaults to {json.dumps(policy['kind'])} for {algorithm}"

        for name, learner in written["learners"].items():
            title = f"[learners.NAME] of algorithm {learner['algorithm']}"
            yield from _key_facts(title, learner, given.get("learners", {}).get(name, {}))

        for name, table in written["tables"].items():
            if "tables" not in given:
                yield from _key_facts(f"[tables.{name}] of a config with no tables", table, {})
                continue
            given_table = given["tables"][name]
            yield from _key_facts(f"[tables.NAME] of kind {table['kind']}", table, given_table)
            if "scorer" in given_table:
                title = f"[tables.NAME.scorer] of kind {table['scorer']['kind']}"
                yield from _key_facts(title, table["scorer"], given_table["scorer"])


def _key_facts(title, section, given_keys):
    for key, value in section.items():
        if key in given_keys:
            yield f"config {title}: {key} is a key"
        else:
            yield f"config {title}: {key} defaults to {json.dumps(value)}"
