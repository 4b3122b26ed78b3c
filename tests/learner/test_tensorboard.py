"""TensorBoard logs."""

import subprocess
import sys

from millpond_learner.reporting.tensorboard import TensorBoard
from support import scalars_of

SCRIPT = """
import sys
from pathlib import Path
from millpond_learner.reporting.tensorboard import TensorBoard

board = TensorBoard(Path(sys.argv[1]))
before = set(sys.modules)
line = dict(env_steps=1, mean_return=1, steps_per_second=1, fill_ratio=0, policy_lag=0, actors=1)
board.add(line | {"figures": {"loss": 0.5}, "dropped_steps": {}}, last=True)
print(sorted(set(sys.modules) - before))
"""


def test_logging_imports_nothing_that_a_stop_could_leave_half_imported(tmp_path):
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT, tmp_path], text=True)
    assert printed == "[]\n"
    assert len(list(tmp_path.glob("events.*"))) == 1


def test_tensorboard_reads_the_log_of_a_folder_that_was_moved(tmp_path):
    board = TensorBoard(tmp_path / "before")
    board.add_scalars({"run": {"mean_return": 2.5, "unknown": None}}, steps=10)
    (tmp_path / "before").rename(tmp_path / "after")
    board.add_scalars({"run": {"mean_return": 4}}, steps=20)
    assert scalars_of(tmp_path / "after") == {"run/mean_return": [(10, 2.5), (20, 4)]}
