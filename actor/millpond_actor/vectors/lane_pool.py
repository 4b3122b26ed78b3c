"""Single environments, divided among the workers that step them."""

import mmap
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from millpond_actor.vectors.base import Identity, as_stated
from millpond_actor.vectors.failure import Failure
from millpond_actor.vectors.lanes import Arguments, Lane, LaneDescription
from millpond_actor.vectors.shared_arrays import SharedArrays
from millpond_actor.vectors.workers import (
    CLOSE_SECONDS,
    InlineWorker,
    ProcessWorker,
    ThreadWorker,
    Worker,
)
from millpond_core.data.seeding import mixed_seed
from millpond_core.errors import ConfigError, EnvError
from millpond_core.policies.spaces.supported import Spaces
from millpond_core.system import memory_file


class LanePool:
    """Makes `Lane`s in its workers, and exchanges steps with them through shared arrays.

    Args:
        make_lane: Makes one lane. Each worker calls it, so for processes it must be picklable.
        lanes: How many lanes to make.
        identity: Its `runner` and `workers` say where the lanes are stepped.
        seed: Seeds the global random generators of worker processes.

    Attributes:
        description: What all the lanes say of their environment.
        identity: The one that was given, with what the environment states of itself.
        arrays: They have a row for each lane, or for each agent of a game that has several.
        every_lane: The arguments of a call to every lane that takes none.
    """

    def __init__(
        self, make_lane: Callable[[], Lane], lanes: int, identity: Identity, seed: int | None = None
    ) -> None:
        self.identity = identity
        self.every_lane: Arguments = dict.fromkeys(range(lanes), ())
        self._workers: dict[Worker, range] = {}
        self._in_call = False
        with ExitStack() as files, ExitStack() as undo:
            undo.callback(self.close)
            allocate = self._start_workers(make_lane, lanes, seed, files)
            self.description = self._create_lanes()
            self.spaces = Spaces.from_json(self.description.spaces)
            rows = lanes * max(len(self.description.agents), 1)
            self.arrays = SharedArrays(self.spaces, rows, allocate)
            for worker in self._workers:
                worker.attach(self.arrays, self.spaces)
            undo.pop_all()
        self.identity = as_stated(identity, self.description.version, self.description.config_hash)

    def call(self, method: str, arguments: Arguments) -> dict[int, Any]:
        """Calls a method of some lanes, and returns their results in the order of the lanes.

        Every worker gets its request before any is waited for. The failure of the lowest lane is
        raised only once all have answered, so that no answer is left for a later call to find.
        """
        if self._in_call:
            raise EnvError("a call to this vector was interrupted, so it can only be closed")
        self._in_call = True
        asked = []
        for worker, lanes in self._workers.items():
            if request := {lane: arguments[lane] for lane in lanes if lane in arguments}:
                worker.send(method, request)
                asked.append(worker)
        results: dict[int, Any] = {}
        for worker in asked:
            results |= worker.receive()
        self._in_call = False
        for lane, result in results.items():
            if type(result) is Failure:
                prefix = f'lane {lane} of "{self.identity.id}" failed in {method}: '
                raise result.as_error(prefix, lane)
        return results

    def seed_workers(self, seed: int) -> None:
        """Seeds the global random generators of each worker process, all differently."""
        for worker, lanes in self._workers.items():
            if isinstance(worker, ProcessWorker):
                worker.seed_globals(_seed_of_worker(seed, lanes))

    def close(self) -> None:
        for worker in self._workers:
            worker.stop()
        deadline = time.monotonic() + CLOSE_SECONDS
        for worker in self._workers:
            worker.join(max(deadline - time.monotonic(), 0))

    def _start_workers(
        self, make_lane: Callable[[], Lane], lanes: int, seed: int | None, files: ExitStack
    ) -> Callable[[int], Any]:
        """Starts the workers, and returns a function that allocates memory which they can reach."""
        count = self.identity.workers
        groups = [range(lanes * n // count, lanes * (n + 1) // count) for n in range(count)]
        if self.identity.runner != "processes":
            # The caller steps the first group itself, and so waits for no thread to wake.
            self._workers[InlineWorker(make_lane)] = groups[0]
            for group in groups[1:]:
                self._workers[ThreadWorker(make_lane)] = group
            return lambda size: mmap.mmap(-1, size)
        memory = _open_memory_file(files)
        for group in groups:
            own_seed = None if seed is None else _seed_of_worker(seed, group)
            self._workers[ProcessWorker(make_lane, memory, own_seed)] = group

        def allocate(size: int) -> mmap.mmap:
            os.ftruncate(memory, size)
            return mmap.mmap(memory, size)

        return allocate

    def _create_lanes(self) -> LaneDescription:
        """Has the workers make their lanes, and returns the description that all agree on."""
        descriptions: dict[int, LaneDescription] = self.call("create", self.every_lane)
        first = descriptions[0]
        for lane, description in descriptions.items():
            for name in LaneDescription._fields:
                if getattr(description, name) != getattr(first, name):
                    raise ConfigError(
                        f'lanes 0 and {lane} of "{self.identity.id}" differ in their {name}'
                    )
        return first


def _seed_of_worker(seed: int, lanes: range) -> int:
    return mixed_seed([seed, lanes.start + 1])


def _open_memory_file(files: ExitStack) -> int:
    """Returns the descriptor of a file with no name, which `files` will close.

    It is not in /dev/shm, because a container has only 64 MB there.
    """
    try:
        descriptor = memory_file.create("millpond-shared-arrays")
    except OSError:
        return files.enter_context(tempfile.TemporaryFile()).fileno()
    files.callback(os.close, descriptor)
    return descriptor
