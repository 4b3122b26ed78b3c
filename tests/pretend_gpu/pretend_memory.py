"""Notes where a tensor's memory is. The note is on its storage, so every view of it shares it."""

import torch

HOST = None


def card_of(tensor):
    """Returns the index of a tensor's card, or HOST."""
    return HOST if tensor.is_sparse else getattr(tensor.untyped_storage(), "card", HOST)


def first_card_of(tensors):
    """Returns the card of the first tensor that is on one, or HOST."""
    return next((card for card in map(card_of, tensors) if card is not HOST), HOST)


def put_on(place, result):
    for tensor in tensors_in(result):
        if not tensor.is_sparse:
            tensor.untyped_storage().card = place
    return result


def is_pinned(tensor):
    return getattr(tensor.untyped_storage(), "pinned", False)


def pin(tensor):
    tensor.untyped_storage().pinned = True
    return tensor


def has_new_memory(tensor, inputs):
    """Says whether a result is neither one of the inputs nor a view of one."""
    return not any(torch._C._is_alias_of(tensor, each) for each in inputs)


def same_memory(tensor):
    """Returns a tensor that stays as this one is now, if this one is later rebound or reshaped."""
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage(), *layout)


def is_shared_on_card(tensor):
    return getattr(tensor.untyped_storage(), "is_shared_on_card", False)


def tensors_in(value):
    if isinstance(value, dict):
        value = [*value.values()]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def map_tensors(function, value):
    """Returns the arguments or results of an operation, with each tensor replaced."""
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map_tensors(function, item) for item in value)
    return function(value) if isinstance(value, torch.Tensor) else value
