"""What the released code is asked to do. Each function returns plain data for a test to judge.

These run in a `ReleasedProcess`, so they may use only what the release had.
"""

import pickle
import sys
import traceback
from contextlib import ExitStack, redirect_stdout

import numpy as np
import torch
from gymnasium.vector.utils import batch_space

import millpond
from released import origin, steps

TABLES = ["paths", "windows"]
TOKEN = "sesame"
TIMEOUT = 60


def make_tables():
    return [
        millpond.PathTable("paths", **steps.PATH_SETTINGS),
        millpond.WindowTable("windows", **steps.WINDOW_SETTINGS),
    ]


def connect(address, token=TOKEN):
    return millpond.Client(address, token=token, reconnect_timeout=5)


def draw(client, table, size=None, **options):
    with client.sample(table, size, timeout=TIMEOUT, **options) as batches:
        return steps.plain(next(batches))


def write_and_draw(address, table, options):
    with connect(address) as client:
        with client.writer(TABLES) as writer:
            steps.write_all(writer)
        return draw(client, table, **options)


def set_priorities(address):
    """Returns the highest windows once each has its priority, and a draw made after that."""
    with connect(address) as client:
        with client.writer(TABLES) as writer:
            steps.write_all(writer)
        _prioritize_ready_windows(client)
        top = steps.plain(client.top_priorities("windows", 5))
        return top, draw(client, "windows", 256, shares={}, beta=1)


def publish_and_watch(address):
    with connect(address) as learner, connect(address) as watcher:
        newest = watcher.watch()
        seen = []
        for value in (1.5, 2.5):
            published = learner.publish({"weight": torch.full((2,), value)})
            version, weights = next(newest)
            seen.append((published, version, weights["weight"].tolist()))
        learner.finish()
        return seen, list(newest)


def act_on_credit(address):
    """Plays an actor and a learner that take turns. Returns each grant, and each batch's ids."""
    grants = []
    batches = []
    rows = iter(steps.IDS)
    with (
        connect(address) as client,
        client.sample("paths", 6, timeout=TIMEOUT) as sampler,
        client.writer("paths", lanes=2, chunk_length=8, timeout=TIMEOUT) as writer,
    ):
        for value in (1.5, 2.5):
            client.publish({"weight": torch.tensor(value)})
            version, weights = writer.next_policy()
            grants.append((version, weights["weight"].item(), writer.credit))
            for _ in range(writer.credit):
                writer.append(steps.fields_of(next(rows)))
            batch = next(sampler)
            batches.append((batch["id"].tolist(), batch.info.version.unique().tolist()))
        client.finish()
        return grants, batches, writer.next_policy()


def read_status(address):
    with connect(address) as client, client.writer(TABLES, name="old") as writer:
        client.publish({"weight": torch.zeros(1)})
        steps.write_all(writer)
        return client.status()


def take_snapshot(address):
    with connect(address) as client, client.writer(TABLES) as writer:
        steps.write_all(writer)
        return client.snapshot()


def overfill(address):
    """Sends a chunk that only the server can refuse, because open paths fill its table."""
    with connect(address) as client, client.writer("paths", timeout=TIMEOUT) as writer:
        writer.write(steps.fields_of(steps.IDS[:2]))
        writer.write(steps.fields_of(steps.IDS[2:4]))
        return _error_of(writer.flush)


def make_mistakes(address):
    with connect(address) as client:
        unknown_table = _error_of(lambda: client.sample("pathz", 1))
    return unknown_table, _error_of(lambda: connect(address, token="wrong").status())


def publish_twice(address):
    with connect(address) as first, connect(address) as second:
        first.publish({"weight": torch.zeros(1)})
        error = _error_of(lambda: second.publish({"weight": torch.ones(1)}))
        version, weights = next(second.watch())
        return error, version, weights["weight"].item()


def store_snapshot(folder):
    """Stops a server whose writer is still there. Returns the keys of the ready windows, by id."""
    with (
        ExitStack() as stack,
        millpond.Server(make_tables(), "127.0.0.1:0", token=TOKEN, out=folder) as server,
    ):
        client = connect(server.address)
        # Left as if by an exception, the client does not wait for the server that has gone.
        stack.callback(client.__exit__, Exception, None, None)
        client.publish({"weight": torch.tensor([1.5, 2.5])})
        steps.write_all(client.writer(TABLES))
        return _prioritize_ready_windows(client)


@torch.no_grad()
def play(folder):
    """Returns what a saved policy gives for fixed observations, over steps that carry its state.

    Today's code runs this function too.
    """
    policy = millpond.load_policy(folder)
    observations = batch_space(policy.observation_space, 16)
    observations.seed(0)
    state = policy.initial_state(16)
    outputs = []
    for _ in range(3):
        obs = _map_leaves(torch.as_tensor, observations.sample())
        action, recorded, state = policy.act(obs, state, deterministic=True)
        outputs.append({"action": action, "recorded": recorded, "state": state})
    return [_map_leaves(torch.Tensor.tolist, each) for each in outputs]


@torch.no_grad()
def predict(folder):
    """Returns the rollout of a saved world model of CartPole. Today's code runs this too."""
    start = torch.linspace(-0.1, 0.1, 8).reshape(2, 4)
    states, _ = millpond.load_policy(folder).rollout(start, torch.tensor([[0, 1], [1, 1]]))
    return states.tolist()


def _prioritize_ready_windows(client):
    ready = client.top_priorities("windows", 100)
    ids = ready["id"][:, 0].numpy()
    with client.sample("windows", 1) as sampler:
        sampler.update_priorities(ready.info.key, steps.priority_of(ids).astype(np.float32))
    return dict(zip(ids.tolist(), ready.info.key.tolist(), strict=True))


def _map_leaves(function, tree):
    if isinstance(tree, dict):
        return {name: _map_leaves(function, branch) for name, branch in tree.items()}
    return function(tree)


def _error_of(call):
    try:
        call()
    except millpond.MillpondError as error:
        return type(error).__name__, str(error)
    return None


def _answer_requests():
    answers = sys.stdout.buffer
    while sys.stdin.buffer.peek(1):
        name, arguments = pickle.load(sys.stdin.buffer)
        result = None
        failure = None
        try:
            with redirect_stdout(sys.stderr):
                result = globals()[name](*arguments)
        except Exception:
            failure = traceback.format_exc()
        pickle.dump((result, failure, origin.loaded_code()), answers)
        answers.flush()


if __name__ == "__main__":
    _answer_requests()
