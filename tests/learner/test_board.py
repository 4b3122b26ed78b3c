"""TensorBoard logs."""

import subprocess
import sys

SCRIPT = """
import sys
from pathlib import Path
from millpond_learner.board import Board

board = Board(Path(sys.argv[1]))
before = set(sys.modules)
line = dict(env_steps=1, mean_return=1, steps_per_second=1, fill_ratio=0, policy_lag=0, actors=1)
board.add(line | {"figures": {"loss": 0.5}, "dropped_steps": {}}, last=True)
print(sorted(set(sys.modules) - before))
"""


def test_logging_imports_nothing_that_a_stop_could_leave_half_imported(tmp_path):
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT, tmp_path], text=True)
    assert printed == "[]\n"
    assert len(list(tmp_path.glob("events.*"))) == 1
