"""Records low-level operations without their effects, and runs them later on the same memory."""

from contextlib import suppress
from dataclasses import dataclass

import torch
from pretend_kernels import run
from pretend_memory import HOST, card_of, has_new_memory, map_tensors, same_memory, tensors_in
from pretend_operations import (
    COPIES,
    name_of,
    named_arguments,
    overload_with_generator,
    written_by,
)


@dataclass
class Step:
    """One operation of a graph.

    Attributes:
        outputs: The memory for each new tensor that it returns, by its position among them all.
        grad_enabled: The CPU's LSTM keeps what its backward pass needs only if this is true.
    """

    operation: torch._ops.OpOverload
    args: tuple
    kwargs: dict
    card: int
    outputs: dict
    grad_enabled: bool

    def replay(self):
        with torch.set_grad_enabled(self.grad_enabled):
            results = tensors_in(run(self.operation, self.args, self.kwargs, self.card))
        for position, output in self.outputs.items():
            output.copy_(results[position])


def record(steps, operation, args, kwargs, card):
    """Adds an operation to `steps`, and returns results that have shapes but no valid values."""
    if operation.is_view or torch.Tag.inplace_view in operation.tags:
        return operation(*args, **kwargs)
    inputs = tensors_in([args, kwargs])
    written = written_by(operation, named_arguments(operation, args, kwargs))
    result = _rehearse(operation, args, kwargs, written)
    outputs = {
        position: same_memory(poison(tensor))
        for position, tensor in enumerate(tensors_in(result))
        if has_new_memory(tensor, inputs)
    }

    def keep(tensor):
        # A copy uses pinned memory at each replay. A kernel takes a host scalar by its value.
        is_frozen = card_of(tensor) is HOST and name_of(operation) not in COPIES
        return same_memory(tensor.clone() if is_frozen else tensor)

    if written or outputs:
        kept = map_tensors(keep, (args, kwargs))
        steps.append(Step(operation, *kept, card, outputs, torch.is_grad_enabled()))
    return result


def poison(tensor):
    """Fills floats with NaN, and other types with zero, which is safe as an index."""
    return tensor.fill_(torch.nan if tensor.is_floating_point() else 0)


def _rehearse(operation, args, kwargs, written):
    """Runs an operation for the shapes of its results, with copies of what it would change."""
    copies = {id(tensor): tensor.clone() for tensor in written}
    originals = {id(copies[id(tensor)]): tensor for tensor in written}
    args, kwargs = map_tensors(lambda each: copies.get(id(each), each), (args, kwargs))
    if drawing := overload_with_generator(operation):
        args, kwargs = (), named_arguments(operation, args, kwargs)
        operation, kwargs = drawing, kwargs | {"generator": torch.Generator()}
    result = _run_on_any_values(operation, args, kwargs, originals)
    for tensor in written:
        if tensor.shape != (shape := copies[id(tensor)].shape):  # It is an empty `out`.
            poison(tensor.resize_(shape))
    return map_tensors(lambda each: originals.get(id(each), each), result)


def _run_on_any_values(operation, args, kwargs, copies):
    """A CPU kernel may refuse the invalid values of a capture, which a card never looks at."""

    def run_on(real, whole):
        def stand_in(tensor):
            memory = tensor if id(tensor) in copies else torch.empty_like(tensor)
            return memory.fill_(real if tensor.is_floating_point() else whole)

        return operation(*map_tensors(stand_in, args), **map_tensors(stand_in, kwargs))

    with suppress(RuntimeError, IndexError):
        return operation(*args, **kwargs)
    with suppress(RuntimeError):
        return run_on(real=0.5, whole=0)
    return run_on(real=0.5, whole=1)
