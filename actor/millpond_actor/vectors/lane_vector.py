"""A vector of single environments. Its results do not depend on the runner that steps them."""

from typing import Any

import numpy as np

from millpond_actor.vectors.base import Flags, Transition, Vector
from millpond_actor.vectors.info import InfoPicker, batched
from millpond_actor.vectors.lane_pool import LanePool
from millpond_actor.vectors.lanes import SNAPSHOT_ABILITIES
from millpond_actor.vectors.seeds import Seeds, one_seed
from millpond_actor.vectors.shared_arrays import BLANK_OUTCOME
from millpond_core.data.tree import Tree, flatten, nest


class LaneVector(Vector):
    """Takes ownership of a pool's environments, each of which is one lane.

    Args:
        pool: The environments.
        picker: Picks the entries of `info` to record.
        options: The options of every reset.
    """

    reseeds = True

    def __init__(self, pool: LanePool, picker: InfoPicker, options: dict[str, Any]) -> None:
        super().__init__(len(pool.arrays.outcomes), pool.spaces, pool.identity, picker.log)
        self._pool = pool
        self._arrays = pool.arrays
        self._picker = picker
        self._options = options
        self.traits = pool.description.traits
        if self.traits.wraps_rewards:  # Such a wrapper may also end an episode at each lost life.
            self._game_continues = np.zeros(self.lanes, bool)

    def _reset(self, seeds: Seeds) -> Tree:
        self._pool.seed_workers(one_seed(seeds))
        return self._reset_lanes(list(range(self.lanes)), seeds, new_game=True)

    def _restart(self, ended: Flags, seeds: Seeds, next_obs: Tree) -> Tree:
        return self._reset_lanes(np.flatnonzero(ended).tolist(), seeds, new_game=False)

    def _reset_lanes(self, lanes: list[int], seeds: Seeds, new_game: bool) -> Tree:
        continues = self._pool.call(
            "reset", {lane: (seeds.item(lane), self._options, new_game) for lane in lanes}
        )
        if self._game_continues is not None:
            self._game_continues[lanes] = list(continues.values())
        return nest(self._arrays.obs)

    def _step(self, actions: Tree) -> Transition:
        for path, column in flatten(actions).items():
            self._arrays.actions[path][:] = column
        outcomes = self._arrays.outcomes
        outcomes[:] = BLANK_OUTCOME
        infos = list(self._pool.call("step", self._pool.every_lane).values())
        if infos[0] is None:
            info = {name: outcomes[name] for name in ("raw_reward", "ticks", "censored")}
        else:
            info = batched(infos)
        picked = self._picker.pick((info, np.ones(self.lanes, bool)))
        reward = outcomes["reward"].copy()
        terminated = outcomes["terminated"] != 0
        truncated = outcomes["truncated"] != 0
        return Transition(nest(self._arrays.obs), reward, terminated, truncated, picked)

    def _clone(self) -> tuple[list[Any], list[Any]]:
        self._require(*SNAPSHOT_ABILITIES)
        states, of_wrappers = zip(
            *self._pool.call("clone_state", self._pool.every_lane).values(), strict=True
        )
        return list(states), list(of_wrappers)

    def _restore(self, states: list[Any], of_wrappers: list[Any]) -> None:
        self._pool.call("restore_state", dict(enumerate(zip(states, of_wrappers, strict=True))))

    def _hashes(self) -> list[Any]:
        self._require("state_hash")
        return list(self._pool.call("state_hash", self._pool.every_lane).values())

    def _generators_took_seeds(self) -> bool:
        seeds = self._pool.call("generator_seed", self._pool.every_lane)
        return bool(list(seeds.values()) == self._seeds.tolist())

    def _render(self, lane: int) -> Any:
        self._require("render")
        return self._pool.call("render", {lane: ()})[lane]

    def _close(self) -> None:
        self._pool.close()

    def _require(self, *methods: str) -> None:
        for method in methods:
            if method not in self._pool.description.abilities:
                self._refuse(method)
