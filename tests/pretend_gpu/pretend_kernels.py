"""Runs the low-level operations of one call on a card, or hands them to the stream's capture."""

from contextlib import contextmanager

import torch
from pretend_cuda import current_stream, machine
from pretend_memory import (
    HOST,
    card_of,
    first_card_of,
    has_new_memory,
    is_pinned,
    is_shared_on_card,
    put_on,
    tensors_in,
)
from pretend_operations import (
    COPIES,
    host_tensors_copied,
    is_composite,
    name_of,
    named_arguments,
    overload_with_generator,
    reads_back,
)
from torch.utils._python_dispatch import TorchDispatchMode


class Kernels(TorchDispatchMode):
    """Sees what one call sends to the dispatcher, which includes a backward pass.

    Args:
        call: The name under which the call counts in `machine.waits`, once at most.
        card: The card for a tensor that is made from no other.
        creates: Whether the call named that card, so that all its results go there.
    """

    def __init__(self, call, card, creates=False):
        self.call, self.card, self.creates = call, card, creates
        self.has_waited = False

    # The inherited methods also set flags of the whole process, which threads would muddle.
    def __enter__(self):
        torch._C._push_on_torch_dispatch_stack(self)

    def __exit__(self, *error):
        torch._C._pop_torch_dispatch_stack(None)

    @classmethod
    def _should_skip_dynamo(cls):
        """Saves every process the seconds that importing the compiler takes."""
        return False

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            if operation.namespace == "aten" and is_composite(operation):
                with self:  # Only inference mode lets such an operation get this far.
                    key = torch._C.DispatchKey.CompositeImplicitAutograd
                    return operation._op_dk(key, *args, **kwargs or {})
            return self._launch(operation, args, kwargs or {})

    def _launch(self, operation, args, kwargs):
        inputs = tensors_in([args, kwargs])
        card = self.card if self.creates or not inputs else first_card_of(inputs)
        if card is HOST:
            return operation(*args, **kwargs)
        arguments = named_arguments(operation, args, kwargs)
        self._wait_if_needed(operation, arguments)
        stream = current_stream(card)
        if capture := stream.capture:
            result = capture.record(operation, args, kwargs, card)
        elif name_of(operation) == "copy_" and _can_be_put_off(arguments):
            stream.queue.add(result := arguments["self"], arguments["src"])
        else:
            if not operation.is_view:
                stream.queue.finish_if_it_uses(inputs)
            result = run(operation, args, kwargs, card)
        put_on(card, [each for each in tensors_in(result) if has_new_memory(each, inputs)])
        return result

    def _wait_if_needed(self, operation, arguments):
        if copied := host_tensors_copied(operation, arguments):
            _count(copied, tensors_in(arguments["self"]) if name_of(operation) in COPIES else [])
            if not current_stream().capture:
                machine.refuse_during_capture(self.call)
            elif not all(map(is_pinned, copied)):
                raise RuntimeError(
                    "Cannot copy between CPU and CUDA tensors during CUDA graph capture "
                    f"unless the CPU tensor is pinned, but {self.call} does"
                )
        blocks = copied and not arguments.get("non_blocking")
        if not self.has_waited and (blocks or reads_back(operation, arguments)):
            machine.wait(self.call)
            self.has_waited = True


def _can_be_put_off(copy):
    """CUDA copies from the host at once unless the memory is pinned.

    Copies within a card's own memory are done at once too, which saves the tests much time.
    """
    ends = copy["self"], copy["src"]
    if on_host := [each for each in ends if card_of(each) is HOST]:
        return copy.get("non_blocking") and is_pinned(on_host[0])
    return any(map(is_shared_on_card, ends))


def _count(host_tensors, targets):
    for tensor in host_tensors:
        if any(tensor is each for each in targets):
            machine.downloaded += tensor.nbytes
        else:
            machine.uploaded += tensor.nbytes


def run(operation, args, kwargs, card):
    """Runs an operation. A random one draws from the card's generator, unless it names another."""
    drawing = overload_with_generator(operation)
    if drawing and named_arguments(operation, args, kwargs).get("generator") is None:
        if card in machine.cards_with_unusable_generators:
            raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")
        return drawing(*args, **kwargs | {"generator": machine.generators[card]})
    return operation(*args, **kwargs)


@contextmanager
def outside_kernels():
    """Sets aside the `Kernels` of a backward pass, for a call that one of its hooks makes."""
    depth = torch._C._len_torch_dispatch_stack()
    outer = torch._C._get_dispatch_stack_at(depth - 1) if depth else None
    if not isinstance(outer, Kernels):
        yield
        return
    outer.__exit__()
    try:
        yield
    finally:
        outer.__enter__()
