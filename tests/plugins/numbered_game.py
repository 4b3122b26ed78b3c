"""A game in turns whose every step can be worked by hand, and policies that show who has acted."""

import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import AECEnv

import millpond

# Each move is its player's, and says who leaves after it, and how.
MOVES = [
    ("a", {}),
    ("b", {}),
    ("c", {"b": "terminated"}),
    ("a", {}),
    ("a", {"a": "truncated"}),
    ("c", {}),
    ("c", {"c": "terminated"}),
]


@millpond.register_env("NumberedTurns")
class NumberedTurns(AECEnv):
    """An agent sees its number, the game's seed, the moves so far and the last action.

    Move m pays 2**m to each agent that is still in the game. Before move m, action m % 3 is
    forbidden, by a mask that is where `mask_in` says.
    """

    def __init__(self, mask_in="obs"):
        self.possible_agents = ["a", "b", "c"]
        self.mask_in = mask_in

    def observation_space(self, agent):
        numbers = spaces.Box(-np.inf, np.inf, (4,), np.float64)
        if self.mask_in == "info":
            return numbers
        return spaces.Dict(observation=numbers, action_mask=spaces.MultiBinary(3))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.seed, self.moves, self.action = seed, 0, -1
        self.agents = list(self.possible_agents)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.rewards = dict.fromkeys(self.agents, 0)
        self.select()

    def mask(self):
        return np.int8(np.arange(3) != self.moves % 3)

    def observe(self, agent):
        numbers = np.array(["abc".index(agent), self.seed, self.moves, self.action], float)
        if self.mask_in == "info":
            return numbers
        return {"observation": numbers, "action_mask": self.mask()}

    def step(self, action):
        if action is None:
            self.agents.remove(self.agent_selection)
        else:
            assert self.mask()[action]
            agent, leaving = MOVES[self.moves]
            self._cumulative_rewards[agent] = 0
            self.rewards = dict.fromkeys(self.agents, 2**self.moves)
            self._accumulate_rewards()
            for each, how in leaving.items():
                (self.terminations if how == "terminated" else self.truncations)[each] = True
            self.moves, self.action = self.moves + 1, action
        self.select()

    def select(self):
        mask = {"action_mask": self.mask()} if self.mask_in == "info" else {}
        self.infos = {agent: {"seat": "abc".index(agent)} | mask for agent in self.agents}
        gone = [each for each in self.agents if self.terminations[each] or self.truncations[each]]
        if self.agents:
            self.agent_selection = gone[0] if gone else MOVES[self.moves][0]


@millpond.register_env("Bids")
class Bids(AECEnv):
    """Two players each name a number, twice. Each sees its own and its rival's last, and the
    higher last bid wins."""

    def __init__(self):
        self.possible_agents = ["first", "second"]

    def observation_space(self, agent):
        return spaces.Box(-np.inf, np.inf, (4,), np.float64)

    def action_space(self, agent):
        return spaces.Discrete(1000)

    def reset(self, seed=None, options=None):
        self.seed, self.bids = seed, [-1, -1]
        self.agents, self.agent_selection = list(self.possible_agents), "first"
        self._cumulative_rewards = dict.fromkeys(self.agents, 0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}

    def observe(self, agent):
        seat = self.possible_agents.index(agent)
        own, rivals = self.bids[seat::2], self.bids[1 - seat :: 2]
        return np.array([seat, self.seed, own[-1], rivals[-1]], float)

    def step(self, action):
        if action is None:
            self.agents.remove(self.agent_selection)
        else:
            self.bids.append(action)
        if action is not None and len(self.bids) == 6:
            lead = int(np.sign(self.bids[-2] - self.bids[-1]))
            self._cumulative_rewards = {"first": lead, "second": -lead}
            self.terminations = dict.fromkeys(self.agents, True)
        self.agent_selection = "second" if self.agent_selection == "first" else "first"


@millpond.register_policy("bidder")
class Bidder(millpond.Policy):
    """It always bids its one weight."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.bid = torch.nn.Parameter(torch.zeros(()))

    def act(self, obs, state, *, deterministic=False):
        return self.bid.long().expand(len(obs)), {}, state


@millpond.register_algorithm("raise")
class Raise(millpond.Algorithm):
    """It bids one more after each batch."""

    def update(self, batches, progress):
        next(batches)
        self.policy.bid.data += 1
        return {}


@millpond.register_opponent("seven")
def seven(obs):
    return 7
