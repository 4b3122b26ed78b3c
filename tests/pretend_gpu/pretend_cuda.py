"""Stands in for `torch.cuda`, with two cards. This is not a GPU.

It shows which card a tensor is on, which calls would wait for it, and which streams were told of a
tensor. It cannot show speed, real memory use, races between streams or the faults of a kernel.
"""

import threading
from contextlib import contextmanager

import torch

CARDS = 2


class Machine:
    """What tests may read and set.

    Attributes:
        waits: The name of each call that has made a thread wait for a card.
        free_bytes: What a card says that it has free. Any one tensor that is larger fails.
        fault: If it is set, every allocation on a card fails with this message.
    """

    def __init__(self):
        self.waits = []
        self.waiting_is_an_error = False
        self.free_bytes = 8 << 30
        self.fault = None
        self.generators = [torch.Generator() for _ in range(CARDS)]

    def wait(self, call):
        if self.waiting_is_an_error:
            raise RuntimeError(f"{call} waits for the GPU")
        self.waits.append(call)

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


class Stream:
    def __init__(self, device=None):
        self.card = card_named(device)

    def synchronize(self):
        # A thread that waits for a side stream does not wait for the card's other work.
        if self in DEFAULT_STREAMS or self is this_thread.stream:
            machine.wait("synchronize")

    def wait_stream(self, other):
        """Does nothing, since all work here is done at once."""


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


def _generator(device):
    return machine.generators[card_named(device)]


_FUNCTIONS = {
    "is_available": lambda: True,
    "device_count": lambda: CARDS,
    "get_device_name": lambda device=None: "a pretend GPU, which is the CPU",
    "current_device": lambda: this_thread.card,
    "set_device": lambda device: setattr(this_thread, "card", card_named(device)),
    "device": lambda device: _with_thread_state("card", card_named(device)),
    "Stream": Stream,
    "stream": lambda stream: _with_thread_state("stream", stream),
    "default_stream": _default_stream,
    "current_stream": lambda device=None: this_thread.stream or _default_stream(device),
    "synchronize": lambda device=None: machine.wait("synchronize"),
    "set_sync_debug_mode": lambda mode: setattr(machine, "waiting_is_an_error", mode == "error"),
    "mem_get_info": lambda device=None: (machine.free_bytes, machine.free_bytes),
    "memory_allocated": lambda device=None: 0,
    "memory_reserved": lambda device=None: 0,
    "manual_seed": lambda seed: _generator(None).manual_seed(seed),
    "get_rng_state": lambda device=None: _generator(device).get_state(),
    "set_rng_state": lambda state, device=None: _generator(device).set_state(state),
}


def install():
    """Replaces those functions, and puts this thread and all later ones under CUDA's rules."""
    from pretend_tensors import CudaRules, streams_told_of

    torch.Tensor.record_stream = lambda tensor, stream: streams_told_of(tensor).append(stream)
    for name, function in _FUNCTIONS.items():
        setattr(torch.cuda, name, function)
    CudaRules().__enter__()
    start = threading.Thread.start

    def start_under_the_rules(thread):
        run = thread.run

        def run_under_the_rules():
            with CudaRules():
                run()

        thread.run = run_under_the_rules
        start(thread)

    threading.Thread.start = start_under_the_rules
