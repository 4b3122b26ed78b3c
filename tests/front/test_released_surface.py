"""Whatever a release offered its users must still be there. Additions are free.

Each release has a frozen list of facts, tests/cases/surface-COMMIT.txt; see tests/surface.
If this test fails, bring back what went. Never edit or regenerate a list.
"""

import os
import subprocess
import sys

import pytest

from support import ROOT
from surface import no_longer_true


def todays_facts():
    """Collects them in a new process, because running a command changes logging and signals."""
    variables = {key: value for key, value in os.environ.items() if not key.startswith("MILLPOND_")}
    paths = [str(ROOT / "tests"), variables.get("PYTHONPATH")]
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    done = subprocess.run(
        [sys.executable, "-m", "surface"], env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, f"the surface could not be collected:\n{done.stderr}"
    return set(done.stdout.splitlines())


def test_every_released_fact_is_still_true():
    lists = sorted((ROOT / "tests/cases").glob("surface-*.txt"))
    assert lists, "tests/cases has no list of released facts"
    today = todays_facts()
    gone = [
        f"{path.name}: {fact}"
        for path in lists
        for fact in no_longer_true(path.read_text().splitlines(), today)
    ]
    if gone:
        pytest.fail("\n".join(["These released facts are no longer true:", *gone]), pytrace=False)


@pytest.mark.parametrize(
    ("required_today", "is_a_break"),
    [("a, b", False), ("a", False), ("nothing", False), ("a, b, c", True), ("a, c", True)],
)
def test_only_a_new_required_parameter_is_a_break(required_today, is_a_break):
    released = ["python f() requires no more than: a, b"]
    today = {f"python f() requires no more than: {required_today}"}
    assert no_longer_true(released, today) == (released if is_a_break else [])
