"""What the tests of deploy/ share."""

import json
import re
import subprocess

import typer.main

from millpond.cli import app
from millpond_core.system import made_token
from millpond_core.wire import invitation
from support import ROOT

DEPLOY = ROOT / "deploy"


def output_of(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def dashboard_queries():
    dashboard = json.loads((DEPLOY / "grafana/dashboards/millpond.json").read_text())
    return [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]


def metrics_named_in(text):
    return set(re.findall(r"\bmillpond[_:][\w:]+", text))


def flag_variables():
    """The variables that the commands read: those of their flags, and three that have none."""
    commands = typer.main.get_command(app).commands.values()
    of_flags = {parameter.envvar for command in commands for parameter in command.params}
    return of_flags | {*invitation.VARIABLES, made_token.SHARED_FILE_VARIABLE}
