"""Runs functions of tensors, for actors and learners alike."""

import gc
import logging
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Literal, TypeAlias, TypeVar

import torch
from torch import Tensor

from millpond_core.errors import MillpondError
from millpond_core.execution import inductor
from millpond_core.execution.arguments import Outline, put_together, take_apart
from millpond_core.execution.cuda_graph import CudaGraph, FlatFunction
from millpond_core.execution.python_state import PythonState
from millpond_core.execution.static import checked_call, line_to_blame
from millpond_core.system.activity import busy

log = logging.getLogger("millpond")

T = TypeVar("T")
Execution: TypeAlias = Literal["cuda-graph", "compiled", "eager"]

CALLS_TO_RECORD = 3
"""After this many calls, a function has been recorded in whatever way it will be."""

_MOST_RECORDINGS = 16


class Runner:
    """Calls functions eagerly, or records them and replays the recordings.

    Every call is a real one, and gives what the eager function would. A function is recorded once
    for each outline of its arguments: their nesting, constants, shapes and dtypes.

    Args:
        device: Where the functions compute. Arguments are moved there.
        owners: The algorithm and the modules that the functions use. They must all be static. With
            none, nothing is recorded.
        fuses: Whether Inductor compiles the functions. On a GPU they are captured in any case.

    Attributes:
        records: Whether it records the functions.
        execution: How the functions run. It turns to "eager" if a recording fails.
        seconds_compiling: The time that it has spent checking and compiling so far.
    """

    def __init__(
        self, device: torch.device, owners: Sequence[object] = (), fuses: bool = False
    ) -> None:
        self.device = device
        self._owners = owners
        self._fuses = fuses
        self._recordings: dict[tuple[object, ...], _Recording] = {}
        self._is_on_the_cpu = device.type == "cpu"
        self.records = bool(owners) and (fuses or not self._is_on_the_cpu)
        self.seconds_compiling = 0.0
        self.execution: Execution = "eager"
        if self.records:
            self.execution = "compiled" if self._is_on_the_cpu else "cuda-graph"

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Returns `function(*arguments)`. The function's next call may overwrite the result.

        Arguments and results are tensors and constants, which may be nested in mappings, lists,
        tuples and batches.

        Raises:
            ConfigError: The function is to be recorded, and is not static.
        """
        if self._is_on_the_cpu and not self.records:
            return function(*arguments)
        tensors: list[Tensor] = []
        result: T = self._call(function, take_apart(arguments, tensors), tensors)
        return result

    def repeat(self, function: Callable[..., T], shared: Any, items: Iterable[Any]) -> Iterator[T]:
        """Yields `run(function, shared, item)` for each item, but passes `shared` in only once."""
        shared_tensors: list[Tensor] = []
        shared_outline = take_apart(shared, shared_tensors)
        last_outline = None
        for item in items:
            if self._is_on_the_cpu and not self.records:
                yield function(shared, item)
                continue
            tensors = shared_tensors.copy()
            outline = tuple, shared_outline, take_apart(item, tensors)
            unchanged = len(shared_tensors) if outline == last_outline else 0
            last_outline = outline
            yield self._call(function, outline, tensors, unchanged)

    def _call(
        self, function: Any, outline: Outline, tensors: list[Tensor], unchanged: int = 0
    ) -> Any:
        recording = self._recordings.get((function, outline))
        if recording and recording.replay:
            return recording.replayed(tensors, unchanged)
        tensors = [each.to(self.device, non_blocking=True) for each in tensors]
        eager = partial(function, *put_together(outline, iter(tensors)))
        if not self.records:
            return eager()
        if recording is None:
            # The first call may fill caches, so it is the second that is checked.
            self._recordings[function, outline] = _Recording(function, outline)
            if len(self._recordings) > _MOST_RECORDINGS:
                self._give_up("the shapes of its inputs keep changing")
            return eager()
        if recording.python_state is None:
            started = time.monotonic()
            result, recording.python_state = checked_call(eager, self._owners, self.device)
            if self._fuses:
                self._compile(recording, tensors)
            self.seconds_compiling += time.monotonic() - started
            return result
        return self._capture(recording, tensors)

    def _compile(self, recording: "_Recording", tensors: list[Tensor]) -> None:
        started = time.monotonic()
        try:
            with busy("compiling, which takes up to a minute the first time"):
                kernel = recording.flat = inductor.compiled(recording.flat, tensors)
        except Exception as error:
            cause = compiler_failure(error)
            if self._is_on_the_cpu:
                self._give_up(cause)
            else:
                log.warning("the CUDA graph is not fused, because %s", cause)
            return
        # The compiler leaves so many objects that each later full collection would stall the run.
        gc.unfreeze()
        gc.collect()
        gc.freeze()
        log.info("compiled in %.0f s", time.monotonic() - started)
        if self._is_on_the_cpu:
            recording.replay = lambda inputs, unchanged: kernel(*inputs)

    def _capture(self, recording: "_Recording", tensors: list[Tensor]) -> Any:
        graph = CudaGraph(recording.flat, self.device)
        outputs = graph.warm_up(tensors)
        try:
            graph.capture()
        except MillpondError:
            raise
        except Exception as error:
            line = line_to_blame(traceback.extract_tb(error.__traceback__), self._owners)
            self._give_up(f"a CUDA graph cannot hold {line}: {_cause(error)}")
        else:
            recording.replay = graph.replay
        return put_together(recording.result_outline, iter(outputs))

    def _give_up(self, cause: str) -> None:
        log.warning('execution falls back to "eager", because %s', cause)
        self.execution = "eager"
        self.records = False
        self._recordings.clear()


class _Recording:
    """What is known of one function, for arguments of one outline.

    Attributes:
        flat: The function from its arguments' tensors to its result's.
        python_state: What the function reads besides tensors, once it has been checked.
        replay: Runs the recording, once there is one. See `CudaGraph.replay`.
    """

    def __init__(self, function: Callable[..., Any], outline: Outline) -> None:
        self.result_outline: Outline = ()

        def flat(*inputs: Tensor) -> list[Tensor]:
            outputs: list[Tensor] = []
            result = function(*put_together(outline, iter(inputs)))
            self.result_outline = take_apart(result, outputs)
            return [each.detach() for each in outputs]

        self.flat: FlatFunction = flat
        self.python_state: PythonState | None = None
        self.replay: Callable[[list[Tensor], int], list[Tensor]] | None = None

    def replayed(self, tensors: list[Tensor], unchanged: int) -> Any:
        assert self.python_state is not None
        assert self.replay is not None
        self.python_state.check()
        return put_together(self.result_outline, iter(self.replay(tensors, unchanged)))


def compiler_failure(error: Exception) -> str:
    """Puts an error of torch's compiler into one line, with the cure if that is known."""
    cure = ": install g++ and Python's headers" if "C++ compile" in str(error) else ""
    return f"compiling failed ({_cause(error)}){cure}"


def _cause(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
