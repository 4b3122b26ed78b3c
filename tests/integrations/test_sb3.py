"""Our buffer under Stable-Baselines3, against its own."""

import base64
import copy
import json
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, SAC
from stable_baselines3.common import buffers
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from millpond import Client, ConfigError, Server, WindowTable
from millpond.integrations.sb3 import ReplayBuffer
from millpond_core.data.tree import flatten
from support import ROOT, make_certificate

BOX = spaces.Box(-1e6, 1e6, (2,))
DICT = spaces.Dict(x=BOX, kind=spaces.Discrete(1000))


@pytest.fixture(params=["local", "remote"])
def where(request, serve):
    """Gives the buffer's keywords."""

    def keywords(window=1):
        if request.param == "local":
            return {}
        client = serve(WindowTable("windows", 100_000, window=window, device="cpu"))
        return {"server": client.server.address}

    return keywords


def rows_of(samples):
    leaves = flatten({k: v for k, v in samples._asdict().items() if v is not None})
    kinds = {path: (each.dtype, each.shape[1:]) for path, each in leaves.items()}
    table = torch.cat([leaves[path].flatten(1).double() for path in sorted(leaves)], dim=1)
    return kinds, set(map(tuple, table.round(decimals=3).tolist()))


@pytest.mark.parametrize(
    ("theirs", "space", "options"),
    [
        (buffers.ReplayBuffer, BOX, {}),
        (buffers.DictReplayBuffer, DICT, {}),
        (buffers.NStepReplayBuffer, BOX, {"n_steps": 3, "gamma": 0.5}),
    ],
)
def test_its_transitions_are_those_of_stable_baselines_own(theirs, space, options, where):
    arguments = 100, space, spaces.Discrete(3), "cpu", 2
    ours = ReplayBuffer(*arguments, **options, **where(options.get("n_steps", 1)))
    peer = theirs(*arguments, **options)

    def obs(t):
        x = np.float32([[t, 0], [t, 1]])
        return {"x": x, "kind": np.array([t, t])} if space is DICT else x

    for t in range(12):
        done = np.array([t % 4 == 3, t % 6 == 5])
        infos = [{"TimeLimit.truncated": done[0] and t == 7}, {}]
        for each in (ours, peer):
            each.add(obs(t), obs(t + 1), np.array([t % 3, 1]), np.float32([t, -t]), done, infos)
    assert ours.size() == peer.size()
    assert rows_of(ours.sample(2000)) == rows_of(peer.sample(2000))
    ours.close()


def test_a_saved_buffer_is_loaded_with_its_steps_even_if_the_server_has_lost_them(where, tmp_path):
    options = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": where()}
    model = DQN("MlpPolicy", "CartPole-v1", **options).learn(200)
    before = rows_of(model.replay_buffer.sample(5000))
    model.save_replay_buffer(tmp_path / "buffer")
    model.save(tmp_path / "model")
    model.replay_buffer.reset()
    model.replay_buffer.close()
    again = DQN.load(tmp_path / "model", model.env)
    again.replay_buffer.close()
    again.load_replay_buffer(tmp_path / "buffer")
    assert (again.replay_buffer.size(), rows_of(again.replay_buffer.sample(5000))) == (200, before)
    assert again.learn(100, reset_num_timesteps=False).replay_buffer.size() == 300
    again.replay_buffer.close()


def test_a_table_has_actions_in_the_environments_units(serve):
    client = serve(WindowTable("windows", 100, device="cpu"))
    ours = ReplayBuffer(100, BOX, spaces.Box(0, 10, (1,)), "cpu", server=client)
    ours.add(np.zeros((1, 2)), np.zeros((1, 2)), np.float32([[0.5]]), np.ones(1), [True], [{}])
    assert ours.sample(1).actions.tolist() == [[0.5]]
    assert next(client.episodes("windows"))["action"].tolist() == [[7.5]]


def test_a_servers_table_that_it_would_misread_is_refused(serve):
    address = serve(WindowTable("windows", 100, window=3)).server.address
    with pytest.raises(ConfigError, match="window = 1, not 3"):
        ReplayBuffer(100, BOX, BOX, server=address).size()


def small(*, env="CartPole-v1", buffer=None, **options):
    options |= {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": buffer}
    return DQN("MlpPolicy", env, policy_kwargs={"net_arch": [8]}, **options)


def add(buffer, *times, done=False):
    """Adds steps of one environment, each of which sees and earns its time."""
    for t in times:
        buffer.add(np.full((1, 2), t), np.full((1, 2), t + 1), np.zeros(1), t, done, [{}])


def times_in(client):
    return [each["reward"].tolist() for each in client.episodes("windows")]


@pytest.mark.filterwarnings("ignore:`n_steps")  # pytest has dropped the buffer's own filter.
def test_it_takes_the_models_n_steps_and_gamma_and_serves_before_a_window_is_full(where):
    options = {"n_steps": 3, "gamma": 0.5, "learning_starts": 8, "train_freq": 2}
    model = small(env=make_vec_env("CartPole-v1", 8), buffer=where(3), **options)
    drawn = model.learn(16).replay_buffer.sample(200)
    assert model._n_updates == 1
    pairs = torch.cat([drawn.rewards, drawn.discounts], dim=1).unique(dim=0)
    assert pairs.tolist() == [[1, 0.5], [1.5, 0.25]]
    drawn = model.learn(800).replay_buffer.sample(300)
    assert (drawn.rewards.max(), drawn.discounts.min()) == (1.75, 0.125)
    model.replay_buffer.close()
    with pytest.raises(ConfigError, match="n_steps is 3 for the model and 2"):
        small(buffer={"n_steps": 2}, n_steps=3)


def test_a_ring_that_is_shorter_than_a_chunk_or_a_window_of_every_lane(serve):
    address = serve(WindowTable("windows", 50, device="cpu")).server.address
    for buffer, size in [({"server": address}, 12), ({"n_steps": 3}, 3)]:
        model = small(env=make_vec_env("CartPole-v1", 4), buffer=buffer, buffer_size=6).learn(400)
        assert model.replay_buffer.size() == size
        model.replay_buffer.close()


def test_saved_files_hold_no_secret_and_open_with_no_server(tmp_path):
    cert, key = make_certificate(tmp_path / "tls")
    token, table = "not-for-sharing", WindowTable("windows", 1000, device="cpu")
    with (
        Server([table], "127.0.0.1:0", token=token, tls_cert=cert, tls_key=key) as server,
        Client(server.address, token=token, tls_ca=cert) as client,
    ):
        keywords = {"server": client}
        model = small(buffer=keywords).learn(120)
        model.save(tmp_path / "model")
        when_saved = copy.deepcopy(model.q_net)
        model.save_replay_buffer(tmp_path / "buffer")
        model.load_replay_buffer(tmp_path / "buffer")
        assert (model.learn(20).replay_buffer.size(), keywords) == (140, {"server": client})
        model.replay_buffer.close()
        with pytest.raises(ConfigError, match=r"to its load\(\)"):
            DQN.load(tmp_path / "model").replay_buffer.size()
        again = DQN.load(tmp_path / "model", replay_buffer_kwargs=keywords)
        assert again.replay_buffer.size() == 140
        again.replay_buffer.close()
    data = zipfile.ZipFile(tmp_path / "model.zip").read("data")
    pickled = [each for each in json.loads(data).values() if isinstance(each, dict)]
    held = [base64.b64decode(each.get(":serialized:", "")) for each in pickled]
    everything = b"".join([data, *held, (tmp_path / "buffer.pkl").read_bytes()])
    assert [each for each in (token, tmp_path, ROOT) if str(each).encode() in everything] == []

    obs = torch.rand(5, 4)
    assert DQN.load(tmp_path / "model").q_net(obs).equal(when_saved(obs))
    local = small()
    local.load_replay_buffer(tmp_path / "buffer")
    assert local.replay_buffer.size() == 120


def test_it_empties_a_servers_table_only_if_nobody_else_has_written_to_it(serve):
    client = serve(WindowTable("windows", 100, device="cpu"))
    ours, other = (ReplayBuffer(100, BOX, spaces.Discrete(2), server=client) for _ in range(2))
    add(ours, 1, 2)
    ours.reset()
    assert ours.size() == 0
    add(other, 7)
    other.close()
    with pytest.raises(ConfigError, match="steps from other writers"):
        ours.reset()
    assert times_in(client) == [[7]]


def test_a_loaded_buffer_adds_what_a_shared_table_lacks_and_overwrites_nothing(serve):
    client = serve(WindowTable("windows", 4, device="cpu"))
    ours = ReplayBuffer(100, BOX, spaces.Discrete(2), server=client.server.address)
    add(ours, 1, 2, 3, 4, done=True)
    saved = pickle.dumps(ours)
    client.clear("windows")
    add(ours, 4, 9, done=True)
    ours.close()
    loaded = pickle.loads(saved)
    assert (loaded.size(), times_in(client)) == (4, [[4], [9], [2], [3]])
    loaded.close()


def test_a_program_that_never_closes_it_loses_no_step_and_gets_no_false_warning(serve):
    client = serve(WindowTable("windows", 1000, window=2, device="cpu"))
    program = f"""
from stable_baselines3 import DQN
from millpond.integrations.sb3 import ReplayBuffer
keywords = dict(server="{client.server.address}")
options = dict(replay_buffer_class=ReplayBuffer, replay_buffer_kwargs=keywords, n_steps=2)
DQN("MlpPolicy", "CartPole-v1", **options).learn(20)
"""
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (ran.returncode, ran.stderr) == (0, "")
    assert sum(map(len, times_in(client))) == 20


@pytest.mark.timeout(600)
def test_dqn_learns(where):
    model = DQN(
        "MlpPolicy",
        "CartPole-v1",
        replay_buffer_class=ReplayBuffer,
        replay_buffer_kwargs={"n_steps": 3, "gamma": 0.99} | where(3),
        learning_rate=lambda left: 2e-3 * left,
        batch_size=128,
        target_update_interval=100,
        exploration_fraction=0.3,
        # The default network stalls near 110 on a third of seeds, with the peer's own buffer too.
        policy_kwargs={"net_arch": [256, 256]},
        seed=1,
    )
    # DQN's return on CartPole swings from one thousand steps to the next, whatever its buffer.
    evaluations = EvalCallback(make_vec_env("CartPole-v1", 10), n_eval_episodes=10, eval_freq=2000)
    model.learn(20_000, evaluations).replay_buffer.close()
    print(f"DQN: {evaluations.best_mean_reward:.0f}")
    assert evaluations.best_mean_reward > 200  # Random play gets 22.


@pytest.mark.timeout(600)
def test_sac_learns(where):
    model = SAC(
        "MlpPolicy",
        "Pendulum-v1",
        replay_buffer_class=ReplayBuffer,
        replay_buffer_kwargs=where(),
        learning_rate=3e-3,
        batch_size=128,
        gamma=0.98,
        tau=0.02,
        policy_kwargs={"net_arch": [64, 64]},
        seed=1,
    ).learn(6000)
    model.replay_buffer.close()
    mean_return = evaluate_policy(model, model.env, 10)[0]
    print(f"SAC: {mean_return:.0f}")
    assert mean_return > -400  # Random play gets -1,200.
