"""Stands in for CUDA graphs: when a capture may begin and end, and what a failed one leaves."""

import itertools
import threading

import torch
from pretend_cuda import DEFAULT_STREAMS, Stream, current_stream, machine
from pretend_recording import record

_EARLIER_ERROR = "CUDA error: operation failed due to a previous error during capture"
_pool_numbers = itertools.count(1)


def graph_pool_handle():
    return (0, next(_pool_numbers))


class Capture:
    """A capture that is under way on the current stream."""

    def __init__(self, error_mode):
        self.error_mode = error_mode
        self.thread = threading.current_thread()
        self.streams = [current_stream()]
        self.steps = []
        self.has_failed = False

    def binds_this_thread(self):
        """Says whether a wait or an upload by the calling thread would ruin this capture."""
        if self.error_mode == "global" or current_stream().capture is self:
            return True
        return self.error_mode == "thread_local" and self.thread is threading.current_thread()

    def record(self, operation, args, kwargs, card):
        if self.has_failed:
            raise RuntimeError(_EARLIER_ERROR)
        if operation.namespace == "c10d":  # Gloo waits for the card, and works on the host.
            machine.refuse_during_capture(str(operation))
        return record(self.steps, operation, args, kwargs, card)


class CUDAGraph:
    def __init__(self):
        self.reset()

    def reset(self):
        self._capture = self._steps = self._pool = None

    def capture_begin(self, pool=None, capture_error_mode="global"):
        stream = current_stream()
        if capture_error_mode not in ("global", "thread_local", "relaxed"):
            raise RuntimeError(f"Unknown capture error mode {capture_error_mode!r}")
        if self._steps is not None:
            raise RuntimeError("This CUDAGraph instance already owns a captured graph.")
        if stream in DEFAULT_STREAMS:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        if stream.capture:
            raise RuntimeError("CUDA error: this stream is already capturing")
        self._pool = pool or graph_pool_handle()
        self._capture = stream.capture = Capture(capture_error_mode)
        machine.captures.append(self._capture)

    def capture_end(self):
        capture, stream = self._capture, current_stream()
        if capture is None or stream is not capture.streams[0]:
            raise RuntimeError("Capture must end on the same stream it began on.")
        self._capture = None
        machine.captures.remove(capture)
        for each in capture.streams:
            each.capture = None
        if capture.has_failed:
            machine.cards_with_unusable_generators |= {stream.card}
        if capture.has_failed or machine.fails_to_capture:
            raise RuntimeError(_EARLIER_ERROR)
        machine.cards_with_unusable_generators -= {stream.card}
        self._steps = capture.steps

    def replay(self):
        self._check_captured("replay")
        if current_stream().capture:
            raise RuntimeError("Cannot prepare for replay during capturing stage.")
        machine.count_call("replay")
        machine.replays += 1
        current_stream().queue.finish()
        with torch._C.DisableTorchFunction(), torch.inference_mode(), torch._C._DisableAutocast():
            for step in self._steps:
                step.replay()

    def pool(self):
        self._check_captured("pool")
        return self._pool

    def _check_captured(self, method):
        if self._steps is None:
            raise RuntimeError(
                f"Called CUDAGraph::{method} without a preceding successful capture."
            )


class GraphContext:
    """Is `torch.cuda.graph`. As there, a `capture_end` that raises leaves the stream current."""

    def __init__(self, cuda_graph, pool=None, stream=None, capture_error_mode="global"):
        self._graph, self._options = cuda_graph, (pool, capture_error_mode)
        self._stream = stream or Stream()

    def __enter__(self):
        torch.cuda.synchronize()
        self._stream_before = current_stream()
        torch.cuda.set_stream(self._stream)
        self._graph.capture_begin(*self._options)

    def __exit__(self, *error):
        self._graph.capture_end()
        torch.cuda.set_stream(self._stream_before)


FUNCTIONS = {
    "CUDAGraph": CUDAGraph,
    "graph": GraphContext,
    "graph_pool_handle": graph_pool_handle,
    "is_current_stream_capturing": lambda: current_stream().capture is not None,
}
