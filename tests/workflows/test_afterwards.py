"""The commands that take saved runs: evaluate, export and compare."""

import json
import shutil

import pytest
from PIL import Image

from support import DART, ROOT, run_command


def test_any_policy_file_is_evaluated_in_a_changed_environment(darts_run, tmp_path):
    file = shutil.copy(darts_run / "best.safetensors", tmp_path / "copy.safetensors")
    assert run_command("evaluate", file)[1].endswith(
        "give --env ID, and --set for any other key of [env]\n"
    )
    for source, flags in ((darts_run / "best.safetensors", ()), (file, ("--env=Dart",))):
        changes = ("--set=env.kwargs.prize=5", '--set=env.log_info=["success"]', "--lanes=2")
        code, output = run_command("evaluate", source, *flags, *changes, "--plugin", DART, "--json")
        result = json.loads(output)
        assert (code, result["mean_return"], result["info"]) == (0, 15, {"success": 1})


@pytest.mark.parametrize("command", [["evaluate"], ["export", "--to=policy.txt"]])
def test_a_runs_plugins_are_named_and_never_imported(command, darts_run, tmp_path):
    folder = shutil.copytree(darts_run, tmp_path / "run")
    assert json.loads((folder / "plugins.json").read_text())["plugins"] == [DART]
    shutil.copy(ROOT / "tests/cases/reports-format-1/plugins.json", folder)
    (tmp_path / "dart.py").write_text("open('imported', 'w')")
    code, output = run_command(*command, folder, cwd=tmp_path)
    assert (code, "this run was trained with --plugin dart.py, which" in output) == (2, True)
    assert not (tmp_path / "imported").exists()


def made_up_run(folder, seed, learning_rate, returns):
    folder.mkdir()
    config = f"[run]\nseed = {seed}\n[learners.main]\nlearning_rate = {learning_rate}\n"
    (folder / "config.toml").write_text(config)
    lines = [
        {"env_steps": 100 * (n + 1), "wall_seconds": n, "steps_per_second": 50, "mean_return": each}
        for n, each in enumerate(returns)
    ]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


def test_runs_that_differ_only_in_seed_are_compared_as_one(tmp_path):
    runs = [
        made_up_run(tmp_path / "a", 1, 0.1, [None, 5, 10]),
        made_up_run(tmp_path / "b", 1, 0.2, [1, 2, 3]),
        made_up_run(tmp_path / "c", 2, 0.1, [0, 5, 20]),
        made_up_run(tmp_path / "d", 3, 0.1, [0, 5, 30]),
    ]
    shutil.copy(ROOT / "tests/cases/reports-format-1/evaluations.jsonl", runs[1])
    code, output = run_command("compare", *runs, runs[0], cwd=tmp_path)
    rows = [line.split() for line in output.splitlines() if "learning_rate" in line]
    assert (code, rows[0]) == (
        0,
        ["learning_rate=0.1", "3", "300", "2", "50", "20.0", "±", "10.0", "-"],
    )
    assert rows[1] == ["learning_rate=0.2", "1", "300", "2", "50", "3.00", "3.00"]
    colors = {
        color
        for _, color in Image.open(tmp_path / "comparison.png").convert("RGB").getcolors(2**24)
    }
    assert {(0x16, 0x67, 0xA8), (0xD5, 0x5E, 0)} <= colors

    _, output = run_command(
        "compare", *runs, "--metric=evaluation.info.success", "--json", cwd=tmp_path
    )
    assert [row["last"] for row in json.loads(output)] == [None, {"mean": 1, "std": None}]
    code, output = run_command("compare", *runs, "--metric=mean_retrun", cwd=tmp_path)
    assert (code, 'did you mean "mean_return"' in output) == (2, True)
    code, output = run_command("compare", tmp_path, cwd=tmp_path)
    assert (code, "not the folder of a trained run" in output) == (2, True)
