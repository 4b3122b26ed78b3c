"""A vector of single environments. Its results do not depend on the runner that steps them."""

import mmap
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

from millpond_actor.vectors.base import Flags, Identity, Moved, Vector
from millpond_actor.vectors.board import Board
from millpond_actor.vectors.info import InfoPicker, batched
from millpond_actor.vectors.lanes import Description, Failure, Lane
from millpond_actor.vectors.seeds import Seeds
from millpond_actor.vectors.workers import (
    CLOSE_SECONDS,
    Arguments,
    InlineWorker,
    ProcessWorker,
    ThreadWorker,
    Worker,
)
from millpond_core.errors import ConfigError, EnvError
from millpond_core.spaces import Spaces
from millpond_core.tree import Tree, flatten, nest


class LaneVector(Vector):
    reseeds = True

    def __init__(
        self,
        make: Callable[[], Lane],
        lanes: int,
        identity: Identity,
        picker: InfoPicker,
        options: dict[str, Any],
    ) -> None:
        self.identity, self._picker, self._options = identity, picker, options
        self._workers: dict[Worker, range] = {}
        self._every: Arguments = dict.fromkeys(range(lanes), ())
        self._in_call = False
        with ExitStack() as files, ExitStack() as undo:
            undo.callback(self._close)
            allocate = self._start(make, lanes, files)
            first = self._described(list(self._call("create", self._every).values()))
            spaces = Spaces.from_json(first.spaces)
            self._board, self._abilities = Board(spaces, lanes, allocate), first.abilities
            for worker in self._workers:
                worker.attach(self._board, spaces)
            undo.pop_all()
        own = {"version": first.version, "config_hash": first.config_hash or identity.config_hash}
        super().__init__(lanes, spaces, identity._replace(**own))  # type: ignore[arg-type]

    def _start(
        self, make: Callable[[], Lane], lanes: int, files: ExitStack
    ) -> Callable[[int], Any]:
        """Starts the workers. Returns what allocates memory that they can reach."""
        runner, count = self.identity.runner, self.identity.workers
        groups = [range(lanes * n // count, lanes * (n + 1) // count) for n in range(count)]
        if runner != "processes":
            # The caller takes the first group itself, and so waits for no thread to wake.
            for group in groups:
                self._workers[(ThreadWorker if group.start else InlineWorker)(make)] = group
            return lambda size: mmap.mmap(-1, size)
        # Not /dev/shm, of which a container has 64 MB.
        if hasattr(os, "memfd_create"):
            files.callback(os.close, memory := os.memfd_create("millpond-board"))
        else:
            memory = files.enter_context(tempfile.TemporaryFile()).fileno()  # noqa: SIM115
        for group in groups:
            self._workers[ProcessWorker(make, memory)] = group

        def allocate(size: int) -> mmap.mmap:
            os.ftruncate(memory, size)
            return mmap.mmap(memory, size)

        return allocate

    def _described(self, lanes: list[Description]) -> Description:
        for number, lane in enumerate(lanes):
            for name, ours, first in zip(lane._fields, lane, lanes[0], strict=True):
                if ours != first:
                    raise ConfigError(
                        f'lanes 0 and {number} of "{self.identity.id}" differ in their {name}'
                    )
        return lanes[0]

    def _reset(self, seeds: Seeds) -> Tree:
        return self._restart(np.ones(self.lanes, bool), seeds, None)

    def _restart(self, ended: Flags, seeds: Seeds, next_obs: Tree) -> Tree:
        lanes = np.flatnonzero(ended).tolist()
        self._call("reset", {lane: (seeds.item(lane), self._options) for lane in lanes})
        return nest(self._board.obs)

    def _step(self, actions: Tree) -> Moved:
        outcomes = self._board.outcomes
        for path, column in flatten(actions).items():
            self._board.actions[path][:] = column
        outcomes[:] = 0, 0, 1, 0, 0, 0
        infos = list(self._call("step", self._every).values())
        if infos[0] is None:
            info = {name: outcomes[name] for name in ("raw_reward", "ticks", "censored")}
        else:
            info = batched(infos)
        picked = self._picker.pick((info, np.ones(self.lanes, bool)))
        flags = outcomes["terminated"] != 0, outcomes["truncated"] != 0
        return Moved(nest(self._board.obs), outcomes["reward"].copy(), *flags, picked)

    def _clone(self) -> tuple[list[Any], list[Any]]:
        self._need("clone_state", "restore_state")
        states, clocks = zip(*self._call("clone_state", self._every).values(), strict=True)
        return list(states), list(clocks)

    def _restore(self, states: list[Any], clocks: list[Any]) -> None:
        self._call("restore_state", dict(enumerate(zip(states, clocks, strict=True))))

    def _hashes(self) -> list[Any]:
        self._need("state_hash")
        return list(self._call("state_hash", self._every).values())

    def _render(self, lane: int) -> Any:
        self._need("render")
        return self._call("render", {lane: ()})[lane]

    def _close(self) -> None:
        for worker in self._workers:
            worker.stop()
        deadline = time.monotonic() + CLOSE_SECONDS
        for worker in self._workers:
            worker.join(max(deadline - time.monotonic(), 0))

    def _need(self, *methods: str) -> None:
        for method in methods:
            if method not in self._abilities:
                self._cannot(method)

    def _call(self, method: str, arguments: Arguments) -> dict[int, Any]:
        """Sends to all, then receives from all. The results are in the order of the lanes."""
        if self._in_call:
            raise EnvError("a call to this vector was interrupted, so it can only be closed")
        self._in_call, asked = True, []
        for worker, lanes in self._workers.items():
            if share := {lane: arguments[lane] for lane in lanes if lane in arguments}:
                worker.send(method, share)
                asked.append(worker)
        results: dict[int, Any] = {}
        for worker in asked:
            results |= worker.receive()
        self._in_call = False
        for lane, result in results.items():
            if type(result) is Failure:
                raise result.error(
                    f'lane {lane} of "{self.identity.id}" failed in {method}: ', lane
                )
        return results
