"""What a low-level operation of torch does on a card: what it writes, draws and waits for."""

from functools import cache

import torch
from pretend_memory import HOST, card_of, tensors_in

COPIES = {"copy_", "_foreach_copy_"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_TAGS_OF_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def name_of(operation):
    return operation.overloadpacket.__name__


def named_arguments(operation, args, kwargs):
    return dict(zip(_parameters(operation), args, strict=False)) | kwargs


def written_by(operation, arguments):
    """Returns the tensors that an operation changes."""
    schema = operation._schema.arguments
    names = [each.name for each in schema if each.alias_info and each.alias_info.is_write]
    if name_of(operation) == "native_batch_norm":  # Its schema leaves these out.
        names += ["running_mean", "running_var"]
    return tensors_in([arguments.get(name) for name in names])


def reads_back(operation, arguments):
    """Says whether the host needs a value from the card, such as the size of the result."""
    name = name_of(operation)
    if name in _INDEXING:
        has_mask = any(i.dtype == torch.bool and card_of(i) is not HOST for i in _index(arguments))
        return has_mask and not _fills_a_mask(arguments)
    if name == "normal":  # It checks that no deviation is negative.
        return isinstance(arguments.get("std"), torch.Tensor)
    if name == "repeat_interleave":
        return arguments.get("output_size") is None
    return name == "_linalg_check_errors" or not _TAGS_OF_READS.isdisjoint(operation.tags)


def host_tensors_copied(operation, arguments):
    """Returns the host tensors that an operation copies to or from a card."""
    name = name_of(operation)
    if name in COPIES:
        pairs = zip(tensors_in(arguments["self"]), tensors_in(arguments["src"]), strict=False)
        tensors = [each for pair in pairs if set(map(card_of, pair)) != {HOST} for each in pair]
    elif name in _INDEXING:
        values = [] if _fills_a_mask(arguments) else tensors_in(arguments.get("values"))
        tensors = _index(arguments) + values
    elif name == "bincount":  # It copies the largest value to the host.
        tensors = [torch.empty(1, device="cpu")]
    else:
        tensors = []
    return [each for each in tensors if card_of(each) is HOST and each.numel()]


@cache
def overload_with_generator(operation):
    """Returns the form of a random operation that takes a generator, or None for any other."""
    if torch.Tag.nondeterministic_seeded not in operation.tags:
        return None
    packet, wanted = operation.overloadpacket, {*_parameters(operation), "generator"}
    overloads = [operation, *(getattr(packet, name) for name in packet.overloads())]
    return next(
        (
            each
            for each in overloads
            if set(_parameters(each)) == wanted and _types(each) == _types(operation)
        ),
        None,
    )


@cache
def is_composite(operation):
    """Says whether an operation has no kernel, and only calls other operations."""
    has_kernel = operation.has_kernel_for_dispatch_key
    keys = torch._C.DispatchKey
    return has_kernel(keys.CompositeImplicitAutograd) and not has_kernel(keys.CPU)


@cache
def _parameters(operation):
    return [each.name for each in operation._schema.arguments]


def _types(operation):
    return [str(each.type) for each in operation._schema.arguments if each.name != "generator"]


def _index(arguments):
    return tensors_in(arguments["indices"])


def _fills_a_mask(arguments):
    """Torch turns `x[mask] = number` into `masked_fill_`, which needs nothing from the host."""
    value = arguments.get("values")
    if value is None or value.numel() != 1 or card_of(value) is not HOST:
        return False
    has_one_mask = [each.dtype for each in _index(arguments)] == [torch.bool]
    return has_one_mask and not arguments.get("accumulate")
