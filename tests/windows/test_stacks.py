"""What stacks of frames take on a GPU, and that they come back as they were written."""

import numpy as np
import pytest
import torch

from millpond import ChunkError, ConfigError, Field, Server, WindowTable, open_snapshot
from millpond_replay.tables import frames, memory
from support import DEVICES, chunk, store_of

AS_ON_A_GPU = DEVICES[1:]
FRAME = 84 * 84


def stacked(length, axis=0, colours=1, count=4):
    """One lane's steps, whose obs has `count` random frames along `axis`."""
    film = np.random.default_rng(0).integers(256, size=(length + count, colours, 84, 84))
    seen = np.stack([np.vstack(film[t : t + count]) for t in range(length + 1)])[:, None]
    seen = np.moveaxis(seen, 2, 2 + axis).astype(np.uint8)
    return chunk(length, values=False, obs=seen[:-1], next_obs=seen[1:])


def write_in_pieces(table, columns, length):
    for start in range(0, len(columns["id"]), length):
        table.write({name: each[start : start + length] for name, each in columns.items()})


def assert_holds(table, columns):
    """Every step that the table holds is the one that was written with its id."""
    count = 0
    for episode in table.episodes():
        count += len(episode["id"])
        for name in {"obs", "next_obs"} & columns.keys():
            written = columns[name].reshape(-1, *columns[name].shape[2:])
            assert np.array_equal(episode[name], written[episode["id"]])
    assert count == len(table) > 0


def frames_a_step(table, frame=FRAME):
    return store_of(table).stored_bytes / len(table) / frame


@pytest.fixture(scope="module")
def pong():
    """Two lanes of Pong, each with an episode's end and the row that EnvPool spends on a reset."""
    env = pytest.importorskip("envpool").make_gymnasium(
        "Pong-v5", num_envs=2, seed=0, max_episode_steps=400
    )
    rng, rows = np.random.default_rng(0), []
    obs, skip = env.reset()[0], np.zeros(2, bool)
    for _ in range(512):
        following, _, terminated, truncated, _ = env.step(rng.integers(6, size=2))
        ends = {"terminated": terminated, "truncated": truncated, "skip": skip}
        rows.append({"obs": obs, "next_obs": following, **ends})
        obs, skip = following, terminated | truncated
    columns = {name: np.stack([row[name] for row in rows]) for name in rows[0]}
    assert columns["skip"].sum() == 2
    return chunk(512, 2, values=False, **columns)


@pytest.mark.parametrize("device", AS_ON_A_GPU)
def test_pong_takes_under_8000_bytes_a_step_and_comes_back_exactly(pong, device, tmp_path):
    table = WindowTable("w", 900, window=3, device=device)
    write_in_pieces(table, pong, 32)
    assert store_of(table).stored_bytes < 900 * 8000
    assert_holds(table, pong)
    with Server([table], "127.0.0.1:0", out=tmp_path):
        pass
    assert_holds(open_snapshot(tmp_path)["w"], pong)


@pytest.mark.parametrize("device", AS_ON_A_GPU)
@pytest.mark.parametrize("length", [1, 16])
@pytest.mark.parametrize(("axis", "colours", "count"), [(0, 1, 4), (2, 1, 4), (0, 3, 3), (2, 3, 2)])
def test_each_frame_is_stored_once_in_any_layout(axis, colours, count, length, device):
    table, columns = WindowTable("w", 100, device=device), stacked(128, axis, colours, count)
    write_in_pieces(table, columns, length)
    assert frames_a_step(table, colours * FRAME) < 1.1
    assert_holds(table, columns)


@pytest.mark.parametrize("device", AS_ON_A_GPU)
def test_stacks_are_found_without_next_obs_and_shared_again_after_an_edit(device):
    table, columns = WindowTable("w", 200, window=2, device=device), stacked(200)
    del columns["next_obs"]
    table.write(columns)
    table.end_writer()
    listed = table.top_priorities(200)
    columns["obs"] = ~columns["obs"]
    for keys, ids in zip(listed.info.key.split(4), listed["id"].split(4), strict=True):
        table.update_fields(keys, {"obs": columns["obs"][ids.cpu().numpy(), 0]})
    assert_holds(table, columns)
    assert frames_a_step(table) < 1.5


@pytest.mark.parametrize("device", AS_ON_A_GPU)
def test_a_snapshot_is_one_moment_beside_edits_and_is_stored_once_again(
    device, tmp_path, monkeypatch
):
    monkeypatch.setattr(frames, "FRAME_BYTES", 40 * FRAME)
    table, columns = WindowTable("w", 300, window=2, device=device), stacked(300)
    table.write(columns)
    with Server([table], "127.0.0.1:0", out=tmp_path):
        pass
    table = open_snapshot(tmp_path, device=device)["w"]
    assert frames_a_step(table) < 1.1
    keys, rng = table.top_priorities(300).info.key.cpu().numpy(), np.random.default_rng(0)
    saved = []
    for frame in store_of(table).save(final=False):
        saved.append(frame)
        noise = rng.integers(256, size=(2, 2, 4, 84, 84), dtype=np.uint8)
        table.update_fields(rng.choice(keys, 2), {"obs": noise})
    assert len(saved) > 50
    copy = WindowTable("w", 300, window=2, device=device)
    store_of(copy).adopt(store_of(table).spec, lambda _: 1.0)
    loader = store_of(copy).restore(saved[0], final=False)
    for frame in saved[1:]:
        loader.load(frame)
    loader.finish()
    assert_holds(copy, columns)


@pytest.mark.parametrize("device", AS_ON_A_GPU)
@pytest.mark.parametrize("fill", ["blank", "noise"])
def test_images_that_show_no_stack_are_stored_whole(fill, device):
    images = np.random.default_rng(0).integers(
        1 if fill == "blank" else 256, size=(9, 1, 3, 64, 64)
    )
    table = WindowTable("w", 100, device=device)
    table.write(chunk(9, obs=images.astype(np.uint8)))
    assert not store_of(table).stacks


@pytest.mark.parametrize("device", AS_ON_A_GPU)
def test_whether_a_million_steps_fit_goes_by_their_measured_size(device, monkeypatch):
    columns = stacked(8)
    spec = {name: Field(each.dtype, each.shape[2:]) for name, each in columns.items()}
    monkeypatch.setattr(memory, "room", lambda _: 7 * 10**9)
    with pytest.raises(ConfigError, match=r"needs 7,\d{3},000,000 bytes"):
        WindowTable("w", 10**6, spec=spec, device=device)
    monkeypatch.setattr(memory, "room", lambda _: 8 * 10**9)
    table = WindowTable("w", 10**6, spec=spec, device=device)
    with pytest.raises(ChunkError, match=r"needs 28,\d{3},000,000 bytes"):
        table.write(columns | {name: columns[name][::-1] for name in ("obs", "next_obs")})
    table.write(columns)
    assert_holds(table, columns)


@pytest.mark.cuda
def test_a_table_goes_on_the_card_that_its_stacks_fit(monkeypatch):
    monkeypatch.setattr(memory, "room", lambda _: 1000 * 2 * FRAME)
    table, columns = WindowTable("w", 1000, device="auto"), stacked(8)
    table.write({name: torch.tensor(each, device="cuda") for name, each in columns.items()})
    assert table.device.type == "cuda"
    assert_holds(table, columns)
