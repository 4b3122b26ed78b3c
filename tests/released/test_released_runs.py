"""Today's code opens and resumes short runs that the released `millpond train` made."""

import json
import shutil
import tomllib
from typing import NamedTuple

import grpc
import pytest
from safetensors import safe_open

from millpond import Client, PathTable, Server, WindowTable
from millpond_core.proto import replay_pb2
from released import scenarios
from released.sides import run_on
from support import lines_of

STEPS = 1024


class Recipe(NamedTuple):
    preset: str
    settings: tuple[str, ...]
    saved_parts: set[str]  # what the release keeps in a checkpoint for this algorithm


SMALL_PPO = ("env.lanes=4", "learners.main.batch_size=256", "learners.main.minibatch_size=128")
SMALL_RING = ("env.lanes=4", "tables.windows.min_size=128", "tables.windows.samples_per_insert=16")
STRUCTURED_GRU = (
    "env.id=Structured",
    "policy.core=gru",
    "policy.cnn_features=16",
    'policy.critic_only=["secret"]',
)
SAC_PARTS = {"_critics", "_critic_optimizer", "_log_temperature", "_temperature_optimizer"}
RECIPES = {
    "ppo": Recipe("pendulum", SMALL_PPO, {"_optimizer"}),
    "ppo-lstm": Recipe("cartpole-memory", SMALL_PPO, {"_optimizer"}),
    "ppo-gru": Recipe("cartpole-memory", SMALL_PPO + STRUCTURED_GRU, {"_optimizer"}),
    "dqn": Recipe("cartpole-dqn", SMALL_RING, {"_optimizer", "_target"}),
    "sac": Recipe("pendulum-sac", SMALL_RING, {"_optimizer", "_target", *SAC_PARTS}),
}


def train(side, recipe, steps, folder):
    settings = [f"--set={each}" for each in recipe.settings]
    return run_on(side, "train", recipe.preset, *settings, f"--steps={steps}", f"--out={folder}")


# The groups keep a run's tests in one pytest process, so that it is trained only once.
@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in RECIPES],
)
def recipe(request):
    return RECIPES[request.param]


@pytest.fixture(scope="module")
def released_run(recipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("released-run")
    train("released", recipe, STEPS, folder)
    return folder


@pytest.fixture
def run(released_run, tmp_path):
    """A copy of the released run, for a test to change."""
    return shutil.copytree(released_run, tmp_path / "run")


def read_checkpoint(folder):
    """Returns every tensor and plain value of a checkpoint as lists and numbers, by key path."""
    with safe_open(folder / "checkpoint.safetensors", "pt") as file:

        def leaves(part, path):
            match part:
                case {"tensor": name}:
                    yield path, file.get_tensor(name).tolist()
                case {"dict": pairs}:
                    for key, value in pairs:
                        yield from leaves(value, (*path, key))
                case {"list": items} | {"tuple": items}:
                    for place, item in enumerate(items):
                        yield from leaves(item, (*path, place))
                case _:
                    yield path, part

        return dict(leaves(json.loads(file.metadata()["outline"]), ()))


def adam_step_counts(checkpoint):
    """An optimiser keeps two moments and a count of steps for each parameter."""
    return {value for path, value in checkpoint.items() if "moments" in path and path[-1] == 2}


def report_spaces(address, folder):
    """Tells a server the run's spaces, as an actor would, but with no steps to follow."""
    with safe_open(folder / "policy.safetensors", "pt") as file:
        spaces = file.metadata()["spaces"].encode()
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        update_run = channel.unary_unary("/millpond.v1.Replay/UpdateRun")
        update_run(replay_pb2.Run(spaces=spaces).SerializeToString(), timeout=30)


def test_the_saved_policy_acts_exactly_as_it_did(released, released_run):
    expected = released.run(scenarios.play, released_run)
    assert expected[0] != expected[1]  # or the comparison would show nothing
    assert scenarios.play(released_run) == expected


def test_a_learner_restores_all_of_the_checkpoint(recipe, released_run, run, launch_on):
    """A learner that gets no batch must save exactly what it loaded.

    A part that it renamed, or failed to restore, comes back missing or with its initial values.
    """
    checkpoint = run / "checkpoint.safetensors"
    copied_at = checkpoint.stat().st_mtime_ns
    tables = [PathTable("paths"), WindowTable("windows", 1000, window=3)]
    with Server(tables, "127.0.0.1:0") as server, Client(server.address) as client:
        report_spaces(server.address, run)
        arguments = run / "config.toml", "--steps=1e6", f"--out={run}", f"--server={server.address}"
        learner = launch_on("today", "learner", *arguments)
        log = []
        for line in learner.stdout:
            log.append(line)
            if "training with" in line:
                break
        assert client.status()["policy_versions"], "".join(log)
        learner.terminate()
        assert learner.wait(60) == 130
    assert checkpoint.stat().st_mtime_ns > copied_at, "the learner saved no checkpoint"

    before = read_checkpoint(released_run)
    after = read_checkpoint(run)
    assert {path[1] for path in before if path[0] == "algorithm"} == recipe.saved_parts
    assert [path for path in before if path not in after] == [], "these keys have gone"
    for path, value in before.items():
        # The release has one count for a normaliser, which each of its entries now gets.
        if str(path[-1]).endswith("moments.count") and isinstance(after[path], list):
            before[path] = [value] * len(after[path])
    assert [path for path in before if after[path] != before[path]] == [], "these were not restored"
    # Adam's moments are matched to parameters by position, so a new order would mix them up.
    for module in (("policy",), ("algorithm", "_critics")):
        weights = [path for path in before if path[:-1] == module]
        assert [path for path in after if path in weights] == weights


def test_train_goes_on_with_more_steps(recipe, run):
    lines_before = lines_of(run)
    last = lines_before[-1]
    before = read_checkpoint(run)
    stored_before = json.loads((run / "replay-server.json").read_text())["tables"]

    goal = last["env_steps"] + STEPS
    assert "Resuming" in train("today", recipe, goal, run)

    lines = lines_of(run)
    assert lines[: len(lines_before)] == lines_before
    assert [line["updates"] for line in lines] == list(range(1, len(lines) + 1))
    resumed = lines[len(lines_before)]
    assert last["env_steps"] <= resumed["env_steps"] < goal <= lines[-1]["env_steps"]
    assert resumed["policy_version"] > last["policy_version"]
    # The server's count goes on too, so it has started from the release's snapshot.
    (table,) = stored_before.values()
    assert resumed["inserted_steps"] >= table["inserted_steps"] >= STEPS

    after = read_checkpoint(run)
    learner = tomllib.loads((run / "config.toml").read_text())["learners"]["main"]
    per_update = learner.get("gradient_steps") or resumed["figures"]["gradient_steps"]
    assert adam_step_counts(before) == {per_update * len(lines_before)}
    assert adam_step_counts(after) == {per_update * len(lines)}
    assert any(after[path] != before[path] for path in before if path[0] == "policy")
    assert json.loads((run / "summary.json").read_text())["stopped_by"] == "steps"
