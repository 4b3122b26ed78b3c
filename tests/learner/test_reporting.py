"""What a learner writes of its progress: metrics.jsonl, the curve and TensorBoard's logs."""

import io
import json
import subprocess
import sys
from itertools import pairwise

from PIL import Image

from millpond.launch.display import Display
from millpond_learner.reporting.curve import curves_of_run, draw_run
from millpond_learner.reporting.metrics_file import MetricsFile
from millpond_learner.trackers.tensorboard import TensorBoard
from support import lines_of, scalars_of

SCRIPT = """
import sys
from pathlib import Path
from millpond_learner.trackers.tensorboard import TensorBoard

board = TensorBoard(Path(sys.argv[1]), "", {})
before = set(sys.modules)
board.log({"run/mean_return": 1}, 1)
board.close()
print(sorted(set(sys.modules) - before))
"""


def test_logging_imports_nothing_that_a_stop_could_leave_half_imported(tmp_path):
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT, tmp_path], text=True)
    assert printed == "[]\n"
    assert len(list(tmp_path.glob("tensorboard/events.*"))) == 1


def test_tensorboard_reads_the_log_of_a_folder_that_was_moved(tmp_path):
    board = TensorBoard(tmp_path, "", {})
    board.log({"run/mean_return": 2.5}, steps=10)
    (tmp_path / "tensorboard").rename(tmp_path / "after")
    board.log({"run/mean_return": 4}, steps=20)
    assert scalars_of(tmp_path / "after") == {"run/mean_return": [(10, 2.5), (20, 4)]}


def test_a_long_run_has_few_lines_but_every_early_one_and_its_last(tmp_path):
    file = MetricsFile(tmp_path)
    for updates in range(1, 200_001):
        file.add({"updates": updates})
    file.end_with({"updates": 200_000})
    written = [line["updates"] for line in lines_of(tmp_path)]
    assert (written[:1999], written[-1]) == ([*range(1, 2000)], 200_000)
    # There are 1,000 / k lines for the k-th thousand of updates, and the sum of 1 / k is 5.87.
    assert 6800 < len(written) < 6950
    assert all(later - earlier <= max(later / 1000, 1) for earlier, later in pairwise(written))
    assert [path.name for path in tmp_path.iterdir()] == ["metrics.jsonl"]


def test_the_display_follows_updates_that_get_no_line(tmp_path, capsys):
    line = {"steps_per_second": 1, "mean_return": 1, "fill_ratio": 0, "policy_lag": 0}
    file = MetricsFile(tmp_path)
    with Display(tmp_path, 100_000):
        for updates in (50_000, 50_001):
            file.add(line | {"updates": updates, "env_steps": updates})
    assert (len(lines_of(tmp_path)), "steps 50,001" in capsys.readouterr().out) == (1, True)


def test_the_curve_has_evaluations_and_logged_entries(tmp_path):
    odd = r"$\cost of _x$"
    training = [(1, None, {}), (2, 5.0, {"success": 0.5}), (3, 7.0, {"success": 0.75, odd: 1})]
    files = {"metrics": training, "evaluations": [(2, 6.0, {"success": 1.0})]}
    for name, rows in files.items():
        lines = [dict(zip(("env_steps", "mean_return", "info"), r, strict=True)) for r in rows]
        (tmp_path / f"{name}.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in lines))
    points = {
        title: [[*zip(curve.steps, curve.values, strict=True)] for curve in curves]
        for title, curves in curves_of_run(tmp_path).items()
    }
    assert points == {
        "Mean return": [[(2, 5), (3, 7)], [(2, 6)]],
        "success": [[(2, 0.5), (3, 0.75)], [(2, 1)]],
        odd: [[(3, 1)]],
    }
    colors = {color[:3] for _, color in Image.open(io.BytesIO(draw_run(tmp_path))).getcolors(2**24)}
    assert {(22, 103, 168), (213, 94, 0)} <= colors
