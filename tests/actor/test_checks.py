"""What an actor refuses to send."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from prometheus_client import CollectorRegistry

import millpond
from millpond import Branching, ChunkError, ConfigError
from millpond_actor.checks.chunks import ChunkChecks
from millpond_actor.loop import run_actor
from millpond_actor.settings import ActorSettings, Assignment, EnvSettings, Side
from millpond_core.data.tree import at, map_tree
from millpond_core.policies.settings import PolicySettings
from millpond_core.policies.spaces.inputs import masked_choices
from millpond_core.policies.spaces.supported import Spaces
from millpond_core.system.plugins import load_plugins
from millpond_core.system.run_info import Environment
from support import WALKERS, table_status

load_plugins([WALKERS])
MASKS = spaces.Dict({"kind": spaces.MultiBinary(2), "wait": spaces.MultiBinary(3)})
SPACES = Spaces(
    spaces.Dict({"action_mask": MASKS, "level": spaces.Discrete(9)}),
    Branching({"wait": spaces.Discrete(3, start=1), "shoot": spaces.Box(0, 1, (2,))}),
)


def good_chunk():
    """Four steps of two lanes. Lane 1 ends an episode on step 1."""
    ids = np.array([[0, 1], [0, 1], [0, 2], [0, 2]])
    masks = {"kind": np.ones((4, 2, 2)), "wait": np.ones((4, 2, 3))}
    return {
        "obs": {"action_mask": masks, "level": ids.copy()},
        "next_obs": {"level": ids.copy()},
        "action": {"kind": np.zeros((4, 2), int), "wait": np.full((4, 2), 3)},
        "log_prob": np.full((4, 2), -300.0),
        "log_prob_parts": {"kind": np.full((4, 2), -100.0), "wait": np.full((4, 2), -200.0002)},
        "terminated": np.zeros((4, 2), bool),
        "truncated": np.array([[0, 0], [0, 1], [0, 0], [0, 0]], bool),
        "episode_id": ids,
        "episode_start": np.array([[1, 1], [0, 0], [0, 1], [0, 0]], bool),
        "state": np.zeros((4, 2, 5)),
    }


def check(columns, cuts=()):
    checks = ChunkChecks(masked_choices(SPACES, "action_mask"), [("level",)])
    for rows in np.split(np.arange(4), cuts):
        part = map_tree(lambda column, rows=rows: column[rows], columns)
        checks.check(part, {("hidden",): part["state"]})


@pytest.mark.parametrize("cuts", [[], [1, 2, 3]], ids=["one chunk", "across chunks"])
@pytest.mark.parametrize(
    ("field", "place", "value", "reason"),
    [
        ("obs.action_mask.kind", (3, 1), 0, 'mask "action_mask.kind" allows nothing'),
        ("obs.action_mask.wait", (2, 0), 0, 'mask "action_mask.wait" allows nothing'),
        ("obs.action_mask.kind", (1, 1, 0), 0, 'mask "action_mask.kind" forbids'),
        ("obs.action_mask.wait", (3, 0, 2), 0, 'mask "action_mask.wait" forbids'),
        ("log_prob", (2, 1), -299.999, "do not add up"),
        ("log_prob", (2, 1), np.nan, "do not add up"),
        ("episode_id", (2, 1), 1, '"episode_id" stays'),
        ("episode_id", (3, 0), 7, '"episode_id" changes'),
        ("episode_start", (2, 1), False, '"episode_start" disagrees'),
        ("episode_start", (1, 0), True, '"episode_start" disagrees'),
        ("obs.level", (3, 1), 5, 'condition "level" changes'),
        ("next_obs.level", (1, 1), 2, 'condition "level" changes'),
        ("state", (2, 0, 4), np.inf, '"state.hidden" is not finite'),
    ],
)
def test_a_fault_is_named_with_its_lane_and_step(field, place, value, reason, cuts):
    columns = good_chunk()
    check(columns, cuts)
    at(columns, field.split("."))[place] = value
    step = 0 if cuts else place[0]
    with pytest.raises(ChunkError, match=f"step {step} of lane {place[1]}, .*{reason}"):
        check(columns, cuts)


def test_only_real_steps_and_allowed_kinds_count():
    columns = good_chunk() | {"skip": np.zeros((4, 2), bool)}
    masks = columns["obs"]["action_mask"]
    # On step 0 waiting is forbidden, so its own mask may allow nothing.
    columns["action"]["kind"][0] = 1
    masks["kind"][0, :, 0] = 0
    masks["wait"][0] = 0
    # Step 2 of lane 1 is skipped, so it may hold anything.
    columns["skip"][2, 1] = True
    masks["kind"][2, 1] = 0
    columns["episode_id"][2, 1] = 99
    with pytest.raises(ChunkError, match="step 0 of lane 1, .episode_start"):
        check(columns, [3])
    columns["episode_start"][3, 1] = True
    check(columns, [3])


@millpond.register_policy("pushy")
class Pushy(millpond.Policy):
    """It takes the action 2, which sets a Walker's fault off, in lane 1."""

    def act(self, obs, state):
        return torch.tensor([0, 2]), {}, state


def start_run(client, **kwargs):
    env = EnvSettings(id="Walker", lanes=2, kwargs=kwargs)
    job = Assignment(
        env,
        ActorSettings(max_failures=1),
        [Side("main", PolicySettings(kind="pushy"), ["paths"])],
        0,
    )
    client.announce(job.to_json())
    client.publish({})


def test_nothing_of_a_chunk_with_no_ticks_in_a_step_is_sent(serve):
    client = serve()
    start_run(client, fault="ticks")
    with pytest.raises(millpond.EnvError, match='"ticks" at step 0 of lane 1 is 0'):
        run_actor(client, None, {}, CollectorRegistry())
    assert table_status(client)["inserted_steps"] == table_status(client)["refused_chunks"] == 0


@pytest.mark.parametrize(("part", "value"), [("version", "2"), ("config_hash", 5), ("id", "x")])
def test_an_actor_with_another_environment_is_refused(part, value, serve):
    client = serve()
    start_run(client)
    with millpond.make_vector("Walker", 1) as vector:
        same = vector.identity._asdict()
    first = Environment(**same | {part: value})
    client.report_environment(b"", first)
    with pytest.raises(ConfigError, match=f"has {part} .*, but the run's has {value!r}"):
        run_actor(client, None, {}, CollectorRegistry())
    other = Environment(**same | {part: value, "runner": "threads", "lanes": 9, "workers": 3})
    client.report_environment(b"", other)
    assert client.wait_for_settings().environment == first
