import numpy as np
import pytest
import torch

from millpond import ChunkError, ConfigError, Field, MillpondError, WindowTable
from millpond_core.data.arrays import DTYPES, to_numpy
from support import DEVICES, chunk, lane, store_of


def by_id(table):
    """Every ready window, by the id of its first step."""
    batch = table.top_priorities(10**6)
    order = batch["id"][:, 0].argsort()
    notes = {name: getattr(batch.info, name) for name in ("mask", "key", "priority")}
    return {name: column[order] for name, column in {**batch, **notes}.items()}


def test_no_window_mixes_two_episodes():
    table = WindowTable("w", 100, window=3)
    letters = lane(*map(ord, "AABCCC"))
    table.write(chunk(6, letter=letters, terminated=lane(0, 1, 1, 0, 0, 1)))
    words = [bytes(row).rstrip(b"\0") for row in by_id(table)["letter"].tolist()]
    assert words == [b"AA", b"A", b"B", b"CCC", b"CC", b"C"]


def test_a_window_is_ready_when_full_ended_or_left_and_a_censored_step_is_masked():
    table = WindowTable("w", 100, window=3)
    table.write(chunk(2, censored=lane(0, 0)))
    with pytest.raises(TimeoutError, match='table "w" is waiting for min_size = 1 windows'):
        table.sample(1)
    table.write(chunk(3, start=2, truncated=lane(0, 1, 0), censored=lane(0, 1, 0)))
    assert by_id(table)["id"].tolist() == [[0, 1, 2], [1, 2, 3], [2, 3, 0], [3, 0, 0]]
    assert by_id(table)["mask"].sum(1).tolist() == [3, 2, 1, 0]
    table.end_writer()
    assert by_id(table)["id"].tolist()[4:] == [[4, 0, 0]]


def test_a_truncated_steps_next_obs_is_the_final_observation():
    table = WindowTable("w", 100, window=2)
    table.write(chunk(2, obs=lane(1, 2), next_obs=lane(2, 99), truncated=lane(0, 1)))
    table.write(chunk(2, start=2, obs=lane(7, 8), next_obs=lane(8, 9)))
    assert by_id(table)["next_obs"].tolist() == [[2, 99], [99, 0], [8, 9]]


@pytest.mark.parametrize("device", DEVICES)
def test_4096_lanes_a_step_at_a_time_keep_each_observation_once(device):
    table, lanes = WindowTable("w", 40_000, window=4, device=device), 4096
    for t in range(30):
        obs = np.arange(t * lanes, (t + 1) * lanes)[None]
        table.write(chunk(1, lanes, start=t * lanes, obs=obs, next_obs=obs + lanes))
    batch = table.sample(2000)
    assert batch.info.mask.all()
    assert (batch["id"].diff() == lanes).all()
    assert batch["next_obs"].equal(batch["id"] + lanes)
    assert store_of(table).peak_next_rows == lanes


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_nested_fields_come_back_bit_for_bit_from_ring_and_archive(dtype, device):
    noise = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 256, 16 * 24, np.uint8)
    given, after = noise.view(DTYPES[dtype])[:24].reshape(2, 4, 1, 3)
    table = WindowTable("w", 10, scorer="events", keep_prob=1, device=device)
    empty = np.zeros((4, 1, 0), np.float32)
    table.write(chunk(4, obs={"a": given, "none": empty}, next_obs={"a": after, "none": empty}))
    batch = table.sample(40, fields=["id", "obs", "next_obs.a"])
    ids = batch["id"][:, 0].cpu()
    assert set(batch.info.source.tolist()) == {0, 1, 2}
    assert to_numpy(batch["obs"]["a"]).tobytes() == given[ids].tobytes()
    assert to_numpy(batch["next_obs"]["a"]).tobytes() == after[ids].tobytes()
    assert (batch["obs"]["none"].shape, list(batch["next_obs"])) == ((40, 1, 0), ["a"])


def test_an_update_for_a_window_that_has_gone_changes_nothing_and_is_counted():
    table = WindowTable("w", 4, alpha=1)
    table.write(chunk(4))
    old = table.sample(4).info.key
    table.write(chunk(4, start=4))
    assert table.update_priorities(old, [9.0] * 4) == 4
    assert table.update_priorities([-1, 2**62, 8], [9.0] * 3) == 3
    table.write(chunk(1, start=8))
    assert by_id(table)["priority"].tolist() == [1] * 4


@pytest.mark.parametrize("device", DEVICES)
def test_a_million_wild_updates_leave_no_residue(device):
    table, rng = WindowTable("w", 5000, alpha=1, device=device), np.random.default_rng(0)
    table.write(chunk(5000))
    keys = by_id(table)["key"].cpu().numpy()
    for _ in range(1000):
        table.update_priorities(rng.choice(keys, 1000), 10 ** rng.uniform(-8, 8, 1000))
    table.update_priorities(keys, np.where(np.arange(5000) == 1234, 1e-8, 0))
    batch = table.sample(20_000)
    assert batch["id"].unique().tolist() == [1234]
    assert batch.info.probability.unique().tolist() == [1]


def test_a_new_window_gets_the_highest_priority_so_far():
    table = WindowTable("w", 10, alpha=0.5)
    table.write(chunk(1))
    key = table.sample(1).info.key
    for priority in (100, 4):
        table.update_priorities(key, [priority])
    table.write(chunk(1, start=1))
    top = table.top_priorities(2).info
    assert top.priority.tolist() == [100, 4]
    assert top.probability.tolist() == pytest.approx([10 / 12, 2 / 12])  # masses 10 and 2


@pytest.mark.parametrize("alpha", [0, 1, 8])
def test_priority_zero_is_never_drawn_and_any_other_can_be(alpha):
    table = WindowTable("w", 10, alpha=alpha)
    table.write(chunk(3))
    keys = by_id(table)["key"]
    for priority in (1e-300, 1e38):
        table.update_priorities(keys, [0, priority, 0])
        assert table.sample(100)["id"].unique().tolist() == [1]
    table.update_priorities(keys[[1, 1]], [5, 0])  # the last counts
    with pytest.raises(TimeoutError, match="its 3 windows all have zero"):
        table.sample(1)


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -1.0, 1e39])
def test_a_bad_priority_is_refused_with_its_whole_update(bad):
    table = WindowTable("w", 10)
    table.write(chunk(2))
    with pytest.raises(MillpondError, match="priority 1 is .* no priority was changed"):
        table.update_priorities(by_id(table)["key"], [5, bad])
    with pytest.raises(MillpondError, match=r"keys \[2\] and priorities \[2, 1\]"):
        table.update_priorities(by_id(table)["key"], [[5], [5]])
    assert by_id(table)["priority"].tolist() == [1, 1]


def test_a_seed_fixes_the_draws_and_listing_does_not_move_them():
    draws = []
    for seed, lists in ((1, False), (1, True), (2, False)):
        torch.manual_seed(len(draws))
        table = WindowTable("w", 100, seed=seed, samples_per_insert=1)
        table.write(chunk(100))
        for _ in range(10 * lists):
            table.top_priorities(100)
        draws.append(table.sample(50)["id"].tolist())
    assert draws[0] == draws[1] != draws[2]


def test_a_table_too_large_for_its_device_is_refused_with_the_bytes_needed():
    flags = {name: Field("bool") for name in ("terminated", "truncated")}
    # A step is 1,000 bytes, 2 of flags, 4 of link and 9 of index.
    with pytest.raises(ConfigError, match="needs 1,024,000,000,000,000 bytes"):
        WindowTable(
            "w", 10**12, spec={"x": Field("uint8", [1000]), **flags}, device="cpu", compress=None
        )
    table = WindowTable("w", 10**6, device="cpu", compress=None)
    with pytest.raises(ChunkError, match="needs 100,000,0.* bytes .* nothing was stored"):
        table.write(chunk(1, huge=np.zeros((1, 1, 10**8), np.uint8)))
    table.write(chunk(1))
    assert len(table) == 1


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"window": 101}, "window = 101 is above capacity = 100"),
        ({"min_size": 101}, "min_size = 101 is above capacity = 100"),
        ({"tolerance": 5}, "samples_per_insert, which is not set"),
        ({"alpha": -1}, "tables.w.alpha = -1"),
        ({"scorer": "events", "shares": {"event": 0.75, "rare": 0.5}}, "add up to 1.25"),
        ({"scorer": "events", "shares": {"rare": -0.5}}, "from 0 to 1"),
        ({"scorer": "events", "shares": {"rate": 0.5}}, 'did you mean "rare"'),
        ({"shares": {"event": 0.5}}, "it has no scorer"),
        ({"scorer": "contact"}, "needs contacts, forces, or both"),
        ({"scorer": {"kind": "contact", "forces": "obs[1:"}}, "entries of one"),
        ({"scorer": "mine"}, "--plugin"),
    ],
)
def test_wrong_settings_are_refused_with_the_reason(settings, reason):
    with pytest.raises(ConfigError, match=reason):
        WindowTable("w", 100, **settings)


def test_lanes_whose_windows_could_never_fill_are_refused():
    with pytest.raises(ChunkError, match="raise its capacity to 200"):
        WindowTable("w", 100, window=4).write(chunk(1, 50))
