"""A learner's newest policy as a player, whose steps are gathered into chunks."""

from typing import Any

import numpy as np
import torch

from millpond_actor.recording.chunks import ChunkFinisher, Collected, check_field_names, step_fields
from millpond_actor.stepping.acting import Acting, to_tensors
from millpond_actor.stepping.recorder import Recorder
from millpond_actor.vectors.base import Flags, Step, games_over, real_lanes
from millpond_actor.vectors.info_log import add_totals
from millpond_actor.vectors.multi_agent import MultiAgentVector
from millpond_core.data.arrays import Array, to_numpy
from millpond_core.data.tree import Tree, at, flatten, map_tree, nest
from millpond_core.policies.base import has_state
from millpond_core.policies.spaces.entries import placeholder
from millpond_core.system.run_info import Total
from millpond_core.tensors.convert import where_lanes

# States and versions are recorded beside the fields, under a name that no field can have.
_NO_FIELD = ""


class LearningPlayer:
    """Keeps each action until its step ends, which may be in a later chunk.

    Its lanes are its seats in every game. Call `start`, then `note` after each move of the match,
    and then `finish`. Each lane's steps fill the first rows of the chunk, and the rest are skipped.

    Args:
        vector: The games.
        seats: The seats that it may have.
        acting: Its policy, for that many lanes. It runs on all of them, so that its shapes are
            fixed, and each lane keeps its own rate of exploration.
        replays: Whether a table will serve the steps more than once.

    Attributes:
        version: That of the policy's weights.
        totals: What is to be logged with the next chunk.
    """

    def __init__(
        self, vector: MultiAgentVector, seats: list[int], acting: Acting, replays: bool
    ) -> None:
        self.version = 0
        self.totals: dict[str, Total] = {}
        self._vector = vector
        self._acting = acting
        self._key = vector.seats[seats[0]].key
        self._lanes = np.arange(vector.lanes).reshape(-1, vector.agents)[:, seats].ravel()
        self._finisher = ChunkFinisher(vector, vector.spaces_of(seats[0]), acting, replays)
        self._recorder = Recorder()
        self._state = acting.initial_state()
        self._is_open = np.zeros(len(self._lanes), bool)  # The lane has acted, and is waiting.
        # By path, this has the observation, action, fields and states of each lane's open step.
        self._open: dict[Any, Array] = {}
        self.start(length=0, moves=0)

    def warm_up(self) -> None:
        """Has the runner record what `act` calls."""
        lanes = len(self._lanes)
        blank = placeholder(self._acting.policy.observation_space)
        obs = map_tree(lambda leaf: np.repeat(leaf[None], lanes, 0), blank)
        self._acting.warm_up(obs, np.ones(lanes, bool))

    def start(self, length: int, moves: int) -> None:
        """Begins a chunk of up to `length` steps a lane, from up to `moves` moves."""
        self._length = length
        self._counts = np.zeros(len(self._lanes), int)
        self._recorder.start(moves)

    @property
    def is_full(self) -> bool:
        return bool(self._counts.max() >= self._length > 0)

    def act(self, obs: Tree, first: Flags, lanes: Array) -> Tree:
        rows = self._lanes.searchsorted(lanes)
        acts = np.zeros(len(self._lanes), bool)
        acts[rows] = True
        obs, first = map_tree(lambda leaf: leaf[self._lanes], obs), first[self._lanes]
        before = self._state
        if has_state(before):
            before = map_tree(torch.clone, self._acting.restarted(first, before))
        action, fields, after = self._acting.act(to_tensors(obs), map_tree(torch.clone, before))
        if has_state(before):
            self._state = where_lanes(to_tensors(acts).to(self._acting.device), after, before)
        begun = {
            **{"obs": obs, "first": first, "action": action, "fields": fields},
            **{"before": before, "after": after, "version": np.full(len(acts), self.version)},
        }
        for path, leaf in flatten(begun).items():
            leaf = to_numpy(leaf)
            self._open.setdefault(path, leaf.copy())[rows] = leaf[rows]
        self._is_open |= acts
        return map_tree(lambda leaf: leaf[rows], nest(self._open)["action"])

    def note(self, step: Step) -> None:
        """Keeps those of its steps that the match's last move has ended."""
        real = self._is_open & real_lanes(step)[self._lanes]
        self._is_open &= ~real
        if not (self._length and real.any()):
            return
        begun = nest(self._open)
        fields = begun.get("fields", {})
        check_field_names(of_policy=fields.keys(), of_info=step.info.keys())
        own = Step(*(map_tree(lambda leaf: leaf[self._lanes], part) for part in step))
        own = own._replace(
            next_obs=at(own.next_obs, self._key),
            terminated=own.terminated & real,
            truncated=own.truncated & real,
            skip=~real,
        )
        columns = step_fields(begun["obs"], begun["action"], own, begun["first"]) | fields
        others = {name: begun.get(name, {}) for name in ("before", "after", "version")}
        self._recorder.add({**columns, _NO_FIELD: others})
        self._counts += real
        if self._vector.info_log.keys:
            counted = np.zeros(self._vector.lanes, bool)
            counted[self._lanes] = real
            self._vector.info_log.count(games_over(step), counted)
            add_totals(self.totals, self._vector.info_log.take())

    def finish(self) -> Collected | None:
        """Returns the chunk, or None if none of its steps has ended."""
        if not self._counts.any():
            return None
        recorded = self._recorder.columns()
        # Each lane's own steps move up to its first rows, in their order.
        order = recorded["skip"].argsort(0, stable=True)[: self._counts.max()]
        columns = map_tree(lambda leaf: leaf[order, np.arange(len(self._lanes))], recorded)
        others = columns.pop(_NO_FIELD)
        chunk = {
            "columns": columns,
            "state_before": map_tree(lambda leaf: leaf[0], others.get("before", {})),
            "states_after": others.get("after", {}),
        }
        finished, state = self._finisher.finish(chunk, nest(self._open).get("fields", {}).keys())
        # Only a lane's first step can have been chosen in an earlier chunk, by an older version.
        versions = np.where(columns["skip"][0], self.version, others["version"][0])
        totals, self.totals = self.totals, {}
        is_older = (versions != self.version).any()
        return Collected(finished, state, totals, versions.tolist() if is_older else [])
