"""Records a function's CUDA kernels once, and launches them again with no Python."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

FlatFunction: TypeAlias = Callable[..., list[Tensor]]
"""A function whose arguments are tensors, and whose result is a list of tensors."""

_capturing: ContextVar["CudaGraph | None"] = ContextVar("capturing", default=None)


class CudaGraph:
    """Call `warm_up`, then `capture`, and then `replay` for each later call of the function."""

    def __init__(self, function: FlatFunction, device: torch.device) -> None:
        self._function = function
        self._device = device
        # Two graphs that were captured on one stream can hang when they are replayed together.
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        self._inputs: list[Tensor] = []
        self._outputs: list[Tensor] = []
        self._launches: list[Callable[[], object]] = []

    def warm_up(self, inputs: list[Tensor]) -> list[Tensor]:
        """Makes a real call on the graph's stream, so that the libraries set up what they need."""
        self._inputs = [each.to(self._device, non_blocking=True, copy=True) for each in inputs]
        with self._on_own_stream():
            return self._function(*self._inputs)

    def capture(self) -> None:
        """Records the function. Nothing runs, so no tensor changes."""
        with self._on_own_stream():
            token = _capturing.set(self)
            collects = gc.isenabled()
            gc.disable()  # Freeing an old graph would spoil the capture.
            try:
                self._begin()
                self._outputs = self._function(*self._inputs)
                self._end()
            except BaseException:
                self._recover()
                raise
            finally:
                _capturing.reset(token)
                if collects:
                    gc.enable()

    def replay(self, inputs: list[Tensor], unchanged: int = 0) -> list[Tensor]:
        """Returns the function's results, which the next replay overwrites.

        The first `unchanged` inputs are those of the last call, and are not copied in again.
        """
        if changed := inputs[unchanged:]:
            torch._foreach_copy_(self._inputs[unchanged:], changed, non_blocking=True)
        for launch in self._launches:
            launch()
        return self._outputs

    def _begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        # In the default mode, a sampler's upload on another thread would spoil the capture.
        self._graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")

    def _end(self) -> None:
        self._graph.capture_end()
        self._launches.append(self._graph.replay)

    def _recover(self) -> None:
        """Ends a capture that failed. The GPU's generator works again only after one succeeds."""
        with suppress(RuntimeError):
            self._graph.capture_end()
        self._pool = torch.cuda.graph_pool_handle()
        with suppress(RuntimeError):
            self._begin()
            torch.zeros((), device=self._device)
            self._graph.capture_end()

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            current.wait_stream(self._stream)


def between_graphs(operation: Callable[[Tensor], None], tensor: Tensor) -> None:
    """Calls `operation(tensor)`. A capture is split here, and each replay makes the call."""
    if (graph := _capturing.get()) is None:
        operation(tensor)
        return
    graph._end()
    graph._launches.append(partial(operation, tensor))
    graph._begin()
