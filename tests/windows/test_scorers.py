import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from millpond import Batch, ChunkError, ConfigError, Scorer, WindowTable
from millpond_core.tensors.selector import select
from millpond_replay.tables.scorers.base import make_scorer
from support import DEVICES, ROOT, chunk, lane, store_of

CASES = json.loads((ROOT / "tests/cases/contact_events.json").read_text())
CONTACT = {"kind": "contact", "contacts": "contact", "forces": "force", "vertical_speed": "speed"}
COURSE = {name: name for name in ("uphill", "uphill_transition", "crossed_top", "displacement")}
LABELS = {"collision": "collision", "collision_valid": "valid"} | COURSE


def scored(settings, device="cpu", **steps):
    """Of one window. Fields left out are those of a robot that stands still on one foot."""
    length = len(next(iter(steps.values())))
    calm = dict.fromkeys(["terminated", "truncated", *LABELS.values()], (False,) * length)
    calm |= {"contact": [1] * length, "force": [[0, 0, 9]] * length, "speed": [0] * length}
    columns = {name: torch.tensor([each], device=device) for name, each in (calm | steps).items()}
    for name in ("terminated", "truncated"):
        columns[name] = columns[name].bool()
    mask = torch.ones((1, length), dtype=torch.bool, device=device)
    rank, marks = make_scorer(settings).score(Batch(columns, SimpleNamespace(mask=mask)))
    return rank.item(), {mark for mark, flag in marks.items() if flag.item()}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_every_worked_contact_case(ending, device):
    for case in CASES:
        steps = {"contact": case["contact"], "force": case["force"], ending: case["ended"]}
        found = scored(CONTACT, device, speed=case["vertical_speed"], **steps)
        assert found == (case["score"], {"rare"} if case["rare"] else set())


def test_every_worked_contact_case_through_a_table():
    for case in CASES:
        table = WindowTable("w", 100, window=6, scorer=CONTACT, keep_prob=1, archive_capacity=6)
        steps = {"contact": "contact", "force": "force", "speed": "vertical_speed"}
        columns = {name: lane(*case[key]) for name, key in steps.items()}
        table.write(chunk(6, terminated=lane(*case["ended"]), **columns))
        batch = table.sample(200, shares={"rare": 1})
        archived = batch["id"][batch.info.source == 2, 0]
        _, steps, *_ = store_of(table).save(final=True)
        assert (steps.arrays["rank",][0], 0 in archived) == (case["score"], case["rare"])


@pytest.mark.parametrize(
    ("steps", "rank", "marks"),
    [
        ({"force": [[np.nan, 150, 150], [np.nan] * 3]}, 2, {"rare"}),
        ({"force": [[np.nan] * 3, [0, 0, 200]]}, 0, set()),
        ({"collision": [0, 1, 1], "valid": [1, 1, 1]}, 8, {"rare"}),
        ({"collision": [0, 1, 0], "valid": [1, 0, 1]}, 0, set()),
        ({"collision": [0, 1, 0], "valid": [1, 1, 1], "terminated": [0, 1, 0]}, 4 + 8, {"rare"}),
        ({"collision": [0, 0, 1], "valid": [1, 1, 1], "terminated": [0, 1, 0]}, 4, {"rare"}),
        ({"collision": [1, 0], "valid": [1, 1], "terminated": [1, 0]}, 8, {"rare"}),
        ({"uphill": [1, 1], "displacement": [[0, 0], [0.001, 0.001]]}, 2, set()),
        ({"uphill": [1, 0], "displacement": [[0, 0], [1, 0]]}, 0, set()),
        ({"uphill": [1, 1], "crossed_top": [0, 1], "displacement": [1, 1]}, 10, {"success"}),
        ({"uphill": [1, 0], "uphill_transition": [1, 0]}, 8, {"success"}),
        ({"uphill": [1, 0], "crossed_top": [0, 1]}, 0, set()),
        (
            {"uphill": [1, 1], "crossed_top": [0, 1], "displacement": [1, 1], "truncated": [0, 1]},
            4 + 2,
            {"rare"},
        ),
        # Two steps in flight are rare, unless stuck on the hill with no collision.
        ({"contact": [0, 0]}, 2, {"rare"}),
        ({"contact": [0, 0], "uphill": [1, 1], "displacement": [0.0005, 0]}, 2, set()),
        ({"contact": [0, 0], "uphill": [1, 1], "displacement": [0.002, 0]}, 4, {"rare"}),
        ({"contact": [0, 0], "uphill": [1, 1], "collision": [1, 0], "valid": [1, 1]}, 10, {"rare"}),
    ],
    ids=str,
)
def test_forces_collisions_and_courses_worked_by_hand(steps, rank, marks):
    assert scored(CONTACT | LABELS, **steps) == (rank, marks)


def test_contacts_can_come_from_slices_of_forces():
    settings = {"kind": "contact", "forces": "obs[1:3, -2:]", "force_width": 2, "impact_force": 4}
    obs = [[9, 3, 4, 9, 0, 0], [9, 0, 0, 9, 0, 0], [9, 0, 0, 9, 0, 1]]
    assert scored(settings, obs=obs) == (2 + 1 + 2, {"rare"})


@pytest.mark.parametrize(
    ("settings", "steps", "rank"),
    [
        ({}, {"reward": [0, 0, 0]}, 0),
        ({}, {"reward": [1, 0, -1], "truncated": [0, 0, 1]}, 6),
        ({"reward_above": 5, "reward_below": "none"}, {"reward": [1, 6, -9]}, 1),
        ({"reward": "none", "truncations": False}, {"truncated": [0, 1]}, 0),
        ({"reward": "none", "truncations": False}, {"terminated": [0, 1]}, 4),
    ],
)
def test_the_generic_scorer_counts_rewards_and_ends(settings, steps, rank):
    assert scored(settings, **steps) == (rank, {"rare"} if rank else set())


@pytest.mark.parametrize(
    ("selector", "reason"),
    [("obs.b", "names no field"), ("obs", "inside: a"), ("obs.a[2:7]", "of 6 entries")],
)
def test_a_selector_that_does_not_fit_says_so(selector, reason):
    batch = {"obs": {"a": torch.arange(6).view(1, 1, 2, 3)}}
    assert select(batch, "obs.a[-1, :2, 3]").tolist() == [[[5, 0, 1, 3]]]
    with pytest.raises(ConfigError, match=reason):
        select(batch, selector)


class ById(Scorer):
    marks, reads = ("rare", "success"), ("id",)

    def __init__(self, fails_at=None):
        super().__init__()
        self.seen, self.fails_at = [], fails_at

    def score(self, windows):
        first = windows["id"][:, 0]
        self.seen += first.tolist()
        if self.fails_at in first.tolist():
            raise ValueError("the wheel came off")
        return first, {"rare": first % 100 == 7, "success": first == 9}


def from_source(batch, name):
    return batch.info.source == batch.info.sources.index(name)


@pytest.mark.parametrize("device", DEVICES)
def test_an_archive_holds_each_marked_window_once_and_outlives_the_ring(device):
    scorer = ById()
    table = WindowTable("w", 50, window=3, scorer=scorer, keep_prob=1, device=device)
    for start in range(0, 550, 10):
        table.write(chunk(10, start=start))
    assert scorer.seen == [0, 0, *range(548)]  # after its trial on zeros
    fills = store_of(table).status()["archive_fill_ratio"]
    assert fills == {"rare": 6 / 50_000, "success": 1 / 50_000}
    batch = table.sample(803)
    assert batch.info.source.bincount().tolist() == [403, 200, 100, 100]
    rare = from_source(batch, "rare")
    assert batch["id"][rare].unique(dim=0).tolist() == [
        [n, n + 1, n + 2] for n in range(7, 550, 100)
    ]
    assert batch["id"][from_source(batch, "success")].unique(dim=0).tolist() == [[9, 10, 11]]
    assert batch.info.weight.unique().tolist() == [1]
    gone = int((batch["id"][rare, 0] < 500).sum())
    assert table.update_priorities(batch.info.key[rare], torch.ones(100)) == gone


def test_archives_keep_by_chance_and_overwrite_their_oldest():
    table = WindowTable("w", 20_000, scorer="events", seed=0)
    table.write(chunk(20_000))
    archived = store_of(table).status()["archive_fill_ratio"]["rare"] * 100_000
    assert 320 < archived < 480  # 400, and 4 deviations
    table = WindowTable("w", 100, scorer="events", keep_prob=1, archive_capacity=4)
    for start, length in ((0, 9), (9, 2)):
        table.write(chunk(length, start=start))
    assert table.sample(200, shares={"rare": 1})["id"].unique().tolist() == [7, 8, 9, 10]


def test_an_empty_sources_share_goes_to_the_ring_and_counts_round_down():
    table = WindowTable("w", 50, scorer=ById(), keep_prob=1)
    table.write(chunk(8))
    assert table.sample(15).info.source.bincount().tolist() == [11, 3, 1]
    assert table.sample(100, shares={"rare": 0.29}).info.source.bincount().tolist() == [71, 0, 29]
    assert table.sample(9, shares={}).info.source.tolist() == [0] * 9


def test_an_archive_is_not_asked_for_fields_that_it_lacks():
    table = WindowTable("w", 50, scorer="events", keep_prob=1, archive_fields=["id"])
    table.write(chunk(8))
    assert list(table.sample(8, fields="id")) == ["id"]
    assert "reward" in table.sample(8, shares={"event": 0.5})
    with pytest.raises(ConfigError, match="do not keep reward"):
        table.sample(8, fields=["id", "reward"])


@pytest.mark.parametrize(
    ("scorer", "reason"),
    [
        ({"kind": "contact", "contacts": "feet"}, 'has no field "feet"'),
        ({"kind": "contact", "forces": "id"}, "1 entries, not vectors of 3"),
        (ById(fails_at=0), "the wheel came off"),
    ],
)
def test_a_scorer_that_cannot_work_refuses_the_first_chunk(scorer, reason):
    table = WindowTable("w", 50, scorer=scorer)
    with pytest.raises(ChunkError, match=reason):
        table.write(chunk(8))
    assert len(table) == 0


def test_a_scorer_that_fails_later_loses_no_steps(caplog):
    table = WindowTable("w", 50, scorer=ById(fails_at=3))
    table.write(chunk(8))
    assert "the wheel came off" in caplog.text
    unscored = store_of(table).status()["unscored_windows"]
    assert (unscored, len(table.top_priorities(99)["id"])) == (8, 8)
