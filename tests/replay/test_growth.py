"""A table whose later steps compress less than its first ones did."""

import numpy as np
import pytest

from millpond import ChunkError, PathTable, WindowTable
from millpond_replay.tables import memory
from support import chunk, store_of

SIZE = 30_000
BLANK = chunk(64, 4, obs=np.zeros((64, 4, SIZE), np.uint8))
NOISY = chunk(64, 4, obs=np.random.default_rng(0).integers(256, size=(64, 4, SIZE), dtype=np.uint8))
each_kind = pytest.mark.parametrize("kind", [PathTable, WindowTable])


@each_kind
def test_it_counts_its_real_bytes_and_warns_of_what_it_will_take(kind, caplog):
    table = kind("t", 1_000_000, device="cpu")
    table.write(BLANK)
    assert store_of(table).stored_bytes < 256 * SIZE / 50
    for _ in range(3):
        table.write(NOISY)
    assert store_of(table).stored_bytes == pytest.approx(3 * 256 * SIZE, rel=0.02)
    (warning,) = caplog.messages
    assert "compress less than its first ones did: when full it will take about 28.0 GiB" in warning


@each_kind
def test_it_refuses_steps_before_the_machine_runs_out(kind, monkeypatch):
    monkeypatch.setattr(memory, "room", lambda device: 20 << 20)
    table = kind("t", 10_000, device="cpu")
    for columns in (BLANK, NOISY, NOISY, NOISY):
        table.write(columns)
    with pytest.raises(ChunkError, match="holds 22 MiB of the 20 MiB .* lower its capacity"):
        table.write(NOISY)


def test_bytes_that_are_overwritten_stop_counting():
    table = WindowTable("t", 512, device="cpu")
    for columns in (BLANK, NOISY, NOISY, BLANK, BLANK, BLANK):
        table.write(columns)
    assert store_of(table).stored_bytes < 512 * SIZE / 50


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("0::/job/step/task", "job/memory.max"),
        ("4:memory:/job/step", "memory/job/step/memory.limit_in_bytes"),
    ],
)
def test_the_limit_is_that_of_the_processs_own_cgroup_or_one_above(
    line, file, tmp_path, monkeypatch
):
    (tmp_path / "cgroup").write_text(f"7:cpu,cpuacct:/other\n{line}\n")
    for name, limit in {file: 1_000_000, "memory.max": "max", "other/memory.max": 1}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{limit}\n")
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "_host_budgets", {})
    assert memory.room(memory.HOST) == 1_000_000
