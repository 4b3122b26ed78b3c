"""Stands in for `torch.cuda`, with two cards. This is not a GPU.

It shows which card a tensor is on, which calls would wait for it, which streams were told of a
tensor, what a graph would replay, and which copies lack a wait. It cannot show speed, real memory
use, races between kernels or the faults of a kernel.
"""

import threading
from contextlib import contextmanager
from types import SimpleNamespace
from weakref import WeakSet

import torch
from pretend_queue import Queue

CARDS = 2


class Machine:
    """What tests may read and set.

    Attributes:
        waits: The name of each call that has made a thread wait for a card.
        calls: If a test sets it to a list, it gets the name of each call into torch.
        replays: How many times a graph has been replayed.
        fails_to_capture: If it is set, every capture fails at its end, and harms no generator.
        free_bytes: What a card says that it has free. Any one tensor that is larger fails.
        fault: If it is set, every allocation on a card fails with this message.
        failing_calls: The names of the driver's calls that fail.
        uploaded: The bytes that have been copied from the host to a card.
        downloaded: The bytes that have been copied from a card to the host.
    """

    def __init__(self):
        self.waits = []
        self.calls = None
        self.replays = 0
        self.fails_to_capture = False
        self.waiting_is_an_error = False
        self.free_bytes = 8 << 30
        self.fault = None
        self.failing_calls = ()
        self.uploaded = self.downloaded = 0
        self.generators = [torch.Generator() for _ in range(CARDS)]
        self.cards_with_unusable_generators = frozenset()
        self.captures = []

    def count_call(self, call):
        if self.calls is not None:
            self.calls.append(call)

    def wait(self, call, stream=None):
        """Waits for a stream, by default this thread's."""
        if self.waiting_is_an_error:
            raise RuntimeError(f"{call} waits for the GPU")
        self.refuse_during_capture(call)
        self.waits.append(call)
        (stream or current_stream()).queue.finish()

    def refuse_during_capture(self, call):
        """Raises if a capture forbids the call in this thread, and makes that capture fail too."""
        ruined = [capture for capture in self.captures.copy() if capture.binds_this_thread()]
        for capture in ruined:
            capture.has_failed = True
        if ruined:
            raise RuntimeError(
                f"CUDA error: operation not permitted when stream is capturing ({call})"
            )

    def allocate(self, size):
        if self.fault:
            raise RuntimeError(self.fault)
        if size > self.free_bytes:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")


class ThreadState(threading.local):
    """As in CUDA, a new thread starts on card 0 and on its default stream."""

    card = 0
    stream = None


machine = Machine()
this_thread = ThreadState()
_streams = WeakSet()


class Stream:
    def __init__(self, device=None):
        self.card = card_named(device)
        self.capture = None
        self.queue = Queue()
        _streams.add(self)

    def synchronize(self):
        # A thread that waits for a side stream does not wait for the card's other work.
        if self in DEFAULT_STREAMS or self is this_thread.stream:
            machine.wait("synchronize", self)
        else:
            machine.refuse_during_capture("synchronize")
            self.queue.finish()

    def wait_stream(self, other):
        """Joins the other stream's capture. That stream's copies are done at once."""
        other.queue.finish()
        if other.capture and not self.capture and self not in DEFAULT_STREAMS:
            self.capture = other.capture
            self.capture.streams.append(self)


class Event:
    """An event has always happened, once it is asked about."""

    def __init__(self, enable_timing=False, blocking=False):
        self._stream = current_stream()

    def record(self, stream=None):
        machine.count_call("record")
        self._stream = stream or current_stream()

    def query(self):
        machine.count_call("query")
        machine.refuse_during_capture("query")
        self._stream.queue.finish()
        return True

    def synchronize(self):
        machine.wait("synchronize", self._stream)


def card_named(device):
    """Returns the card that an argument of `torch.cuda` stands for."""
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return this_thread.card if index is None else index


DEFAULT_STREAMS = [Stream(card) for card in range(CARDS)]


@contextmanager
def _with_thread_state(name, value):
    before = getattr(this_thread, name)
    setattr(this_thread, name, value)
    try:
        yield
    finally:
        setattr(this_thread, name, before)


def _default_stream(device=None):
    return DEFAULT_STREAMS[card_named(device)]


def current_stream(device=None):
    return this_thread.stream or _default_stream(device)


def _set_stream(stream):
    this_thread.card = stream.card
    this_thread.stream = None if stream in DEFAULT_STREAMS else stream


def _synchronize(device=None):
    machine.wait("synchronize")
    for stream in list(_streams):
        stream.queue.finish()


def _generator(device):
    return machine.generators[card_named(device)]


def _seed_all(seed):
    for generator in machine.generators:
        generator.manual_seed(seed)


def _set_sync_debug_mode(mode):
    machine.waiting_is_an_error = mode in ("error", 2)


FUNCTIONS = {
    "is_available": lambda: True,
    "is_bf16_supported": lambda including_emulation=True: True,
    "device_count": lambda: CARDS,
    "get_device_name": lambda device=None: "a pretend GPU, which is the CPU",
    "get_device_properties": lambda device=None: SimpleNamespace(uuid=f"card-{card_named(device)}"),
    "current_device": lambda: this_thread.card,
    "set_device": lambda device: setattr(this_thread, "card", card_named(device)),
    "device": lambda device: _with_thread_state("card", card_named(device)),
    "Event": Event,
    "Stream": Stream,
    "set_stream": _set_stream,
    "stream": lambda stream: _with_thread_state("stream", stream),
    "default_stream": _default_stream,
    "current_stream": current_stream,
    "synchronize": _synchronize,
    "set_sync_debug_mode": _set_sync_debug_mode,
    "get_sync_debug_mode": lambda: 2 if machine.waiting_is_an_error else 0,
    "mem_get_info": lambda device=None: (machine.free_bytes, machine.free_bytes),
    "memory_allocated": lambda device=None: 0,
    "memory_reserved": lambda device=None: 0,
    "manual_seed": lambda seed: _generator(None).manual_seed(seed),
    "manual_seed_all": _seed_all,
    "get_rng_state": lambda device=None: _generator(device).get_state(),
    "set_rng_state": lambda state, device=None: _generator(device).set_state(state),
}
