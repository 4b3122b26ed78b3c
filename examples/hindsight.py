"""Hindsight replay (Andrychowicz et al. 2017) from a table of whole episodes.

The task is to flip bits, one a step, until they equal a goal. Only that is rewarded, and with 20
bits chance hardly ever gets there, so plain DQN has nothing to learn from. Hindsight replay
pretends that the goal was a state which the episode did reach.
"""

import argparse
import copy

import torch
from torch import Tensor, nn

from millpond import Batch, WindowTable

BITS = 20  # This is also the most steps of an episode.
LANES = 16
GAMMA = 0.9


def q_values(network: nn.Module, bits: Tensor, goal: Tensor) -> Tensor:
    values: Tensor = network(torch.cat([bits, goal], dim=1).float() * 2 - 1)
    return values


@torch.no_grad()
def play(network: nn.Module, lanes: int, epsilon: float, table: WindowTable | None = None) -> float:
    """Plays one episode in each lane, and returns the share that reached their goals."""
    bits, goal = torch.rand(2, lanes, BITS) < 0.5
    solved = torch.zeros(lanes, dtype=torch.bool)
    for t in range(BITS):
        best = q_values(network, bits, goal).argmax(1)
        action = torch.randint(BITS, [lanes]).where(torch.rand(lanes) < epsilon, best)
        next_bits = bits ^ nn.functional.one_hot(action, BITS).bool()
        reached = (next_bits == goal).all(1)
        if table is not None:
            step = {"bits": bits, "goal": goal, "action": action, "next_bits": next_bits}
            ends = {"terminated": reached, "truncated": torch.full([lanes], t == BITS - 1)}
            table.append(step | ends | {"skip": solved})
        bits, solved = next_bits, solved | reached
    return float(solved.float().mean())


def transitions(episodes: Batch, hindsight: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Picks a step of each episode. A share of them get a later state of theirs as the goal."""
    lengths = episodes.info.mask.sum(1)
    rows = torch.arange(len(lengths))
    now = (torch.rand(len(rows)) * lengths).long()
    later = now + (torch.rand(len(rows)) * (lengths - now)).long()
    is_relabelled = torch.rand(len(rows), 1) < hindsight
    goal = episodes["next_bits"][rows, later].where(is_relabelled, episodes["goal"][rows, now])
    bits, action, next_bits = (
        episodes[name][rows, now] for name in ("bits", "action", "next_bits")
    )
    return bits, goal, action, next_bits


def train(hindsight: float, rounds: int, seed: int) -> float:
    """Returns the success rate of the final policy."""
    torch.manual_seed(seed)
    table = WindowTable("episodes", 200_000, window=BITS, stride="episode", seed=seed, device="cpu")
    network = nn.Sequential(nn.Linear(2 * BITS, 256), nn.ReLU(), nn.Linear(256, BITS))
    target = copy.deepcopy(network)
    optimizer = torch.optim.Adam(network.parameters(), lr=1e-3)
    for _ in range(rounds):
        play(network, LANES, epsilon=0.2, table=table)
        for _ in range(20):
            bits, goal, action, next_bits = transitions(table.sample(128), hindsight)
            with torch.no_grad():
                best_next = q_values(target, next_bits, goal).amax(1).clamp(-1 / (1 - GAMMA), 0)
                # Each step costs 1, except for the one that reaches the goal.
                wanted = (GAMMA * best_next - 1) * (next_bits != goal).any(1)
            values = q_values(network, bits, goal).gather(1, action[:, None]).squeeze(1)
            optimizer.zero_grad()
            nn.functional.mse_loss(values, wanted).backward()
            optimizer.step()
        target.load_state_dict(network.state_dict())
    return play(network, lanes=1000, epsilon=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=400)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for name, hindsight in (("plain DQN", 0.0), ("with hindsight", 0.8)):
        print(f"{name}: {train(hindsight, arguments.rounds, arguments.seed):.1%} of goals reached")


if __name__ == "__main__":
    main()
