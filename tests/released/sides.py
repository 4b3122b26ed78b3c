"""Runs commands and functions with the released code or with today's."""

import os
import pickle
import subprocess
import sys

from released import origin
from support import ROOT, run_command

PLUGINS = [ROOT / "tests/released/origin.py", ROOT / "tests/released/structured_env.py"]


def variables_for(side):
    """Returns the variables under which a new process runs that side: "released" or "today"."""
    variables = {
        "EXPECTED_CODE": side,
        "PYTHONSAFEPATH": "1",  # or the current folder's code would come first
        "OMP_NUM_THREADS": "1",
    }
    if side == "released":
        variables["PYTHONPATH"] = os.pathsep.join([str(origin.INSTALLED), str(ROOT / "tests")])
    return variables


def plugin_flags():
    return [f"--plugin={path}" for path in PLUGINS]


def run_on(side, *arguments):
    """Runs a `millpond` command that must succeed, and returns its output."""
    code, output = run_command(*arguments, *plugin_flags(), variables=variables_for(side))
    assert code == 0, output
    return output


class ReleasedProcess:
    """A process that has the released code, and runs the functions of scenarios.py on request."""

    def __init__(self):
        self._process = subprocess.Popen(
            [sys.executable, "-m", "released.scenarios"],
            env=os.environ | variables_for("released"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def run(self, scenario, *arguments):
        pickle.dump((scenario.__name__, arguments), self._process.stdin)
        self._process.stdin.flush()
        result, failure, loaded_code = pickle.load(self._process.stdout)
        assert failure is None, f"the released code raised:\n{failure}"
        assert loaded_code == {"released"}
        return result

    def close(self):
        self._process.kill()
        self._process.communicate()
