"""Your own actors and training loop, on the replay service alone.

python examples/own_loop.py

Two actor processes play CartPole. This process holds the server, learns by REINFORCE from the
returns that the table computes, and sends its weights back through the server.
"""

import argparse
import multiprocessing

import gymnasium
import numpy as np
import torch
from torch.distributions import Categorical

from millpond import Client, PathTable, Server

LANES = 16


def make_network() -> torch.nn.Module:
    torch.set_num_threads(1)
    return torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.Tanh(), torch.nn.Linear(32, 2))


@torch.no_grad()
def act(address: str, seed: int) -> None:
    torch.manual_seed(seed)
    network, envs = make_network(), gymnasium.make_vec("CartPole-v1", LANES)
    obs, _ = envs.reset(seed=seed)
    resetting = np.zeros(LANES, bool)
    with Client(address) as client, client.writer("paths", lanes=LANES) as writer:
        while (newest := writer.next_policy()) is not None:
            network.load_state_dict(newest.weights)
            for _ in range(writer.credit):
                action = Categorical(logits=network(torch.from_numpy(obs))).sample().numpy()
                next_obs, reward, terminated, truncated, _ = envs.step(action)
                step = {"obs": obs, "action": action, "reward": reward}
                # This vector spends the step after an episode's end on its reset.
                flags = {"terminated": terminated, "truncated": truncated, "skip": resetting}
                writer.append(step | flags)
                obs, resetting = next_obs, terminated | truncated


def learn(client: Client, target: float, most_updates: int = 500) -> float:
    torch.manual_seed(0)
    network = make_network()
    optimizer = torch.optim.Adam(network.parameters(), lr=1e-2)
    mean_return = 0.0
    with client.sample("paths", size=2048, timeout=120) as batches:
        while mean_return < target and client.publish(network.state_dict()) <= most_updates:
            batch = next(batches)
            log_prob = Categorical(logits=network(batch["obs"])).log_prob(batch["action"])
            optimizer.zero_grad()
            (-log_prob * batch.info.advantage).mean().backward()
            optimizer.step()
            mean_return = client.status()["mean_return"]
    return mean_return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", type=float, default=200.0, help="the mean return to stop at")
    target = parser.parse_args().target
    table = PathTable("paths", gamma=0.98, whole_episodes=True, normalize=True, max_lag=1)
    spawn = multiprocessing.get_context("spawn")  # a fork beside a live server would hang
    with Server([table], "127.0.0.1:0") as server, Client(server.address) as client:
        actors = [spawn.Process(target=act, args=(server.address, n), daemon=True) for n in (1, 2)]
        for actor in actors:
            actor.start()
        print(f"mean return {learn(client, target):.1f}")
        client.finish()
        for actor in actors:
            actor.join()


if __name__ == "__main__":
    main()
