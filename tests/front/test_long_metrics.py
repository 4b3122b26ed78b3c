"""A long run's metrics are read in constant memory."""

import json
import tracemalloc

from millpond.config import sources
from millpond.launch import comparison
from millpond.launch.progress import NewLines


def append(path, versions):
    with path.open("a") as file:
        for each in versions:
            line = {"env_steps": each, "policy_version": each, "mean_return": each / 2}
            print(json.dumps(line), file=file)


def test_memory_does_not_grow_with_the_lines(tmp_path):
    (tmp_path / "config.toml").write_text(sources.presets()["cartpole"])
    append(tmp_path / "metrics.jsonl", range(1, 60_002))
    sources.read_saved(tmp_path)  # What it imports is not to be counted.
    tracemalloc.start()
    try:
        ((run,),) = comparison.read_groups([tmp_path], "mean_return").values()
        NewLines(tmp_path / "metrics.jsonl")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1e6
    assert run.points == [(steps, steps / 2) for steps in range(1, 60_002, 16)]


def test_lines_are_given_once_although_the_file_is_cut_and_regrows(tmp_path):
    path = tmp_path / "metrics.jsonl"
    append(path, [1, 2])
    checkpoint = path.read_text()
    lines = NewLines(path)
    append(path, [3, 3, 4])
    with path.open("a") as file:
        file.write('{"policy_version"')  # This line is still being written.
    assert [line["policy_version"] for line in lines.take()] == [3, 3, 4]
    path.write_text(checkpoint)
    append(path, [6, 6, 7, 8])
    assert [line["policy_version"] for line in lines.take()] == [6, 6, 7, 8]
