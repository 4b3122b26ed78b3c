"""Makes CPU tensors say that they are on a card, and refuse what a CUDA tensor refuses.

The card is noted on a tensor's storage, so every view of it is on that card too.
"""

import torch
from pretend_cuda import card_named, machine
from torch.overrides import TorchFunctionMode

HOST = None

_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
_INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}
_READING_BACK = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__"}
_WAITING = {*_READING_BACK, "nonzero", "equal", "masked_select"}
_NOT_ABOUT_DATA = {"device", "_parse_to", "_has_compatible_shallow_copy_type", "__set__"}


def card_of(tensor):
    """Returns the index of a tensor's card, or HOST."""
    return HOST if tensor.is_sparse else getattr(tensor.untyped_storage(), "card", HOST)


def streams_told_of(tensor):
    """Returns the streams that `record_stream` has named for this tensor's memory."""
    return vars(tensor.untyped_storage()).setdefault("streams", [])


class CudaRules(TorchFunctionMode):
    """Sees every call of a torch function in the thread that entered it."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        kwargs.pop("pin_memory", None)
        name = getattr(function, "__name__", "")
        if name in _NOT_ABOUT_DATA:
            return function(*args, **kwargs)
        if name == "__get__":
            return _attribute(function, args[0])
        if name in ("to", "cpu", "cuda"):
            return _move(name, args[0], args[1:], kwargs)
        if kwargs.get("device") is not None:
            return _create(function, args, kwargs)
        return _compute(name, function, args, kwargs)


def _attribute(getter, tensor):
    name = getattr(getter.__self__, "__name__", "")
    if name == "grad":
        return _put_on(card_of(tensor), getter(tensor))
    if name in ("device", "is_cuda", "is_cpu") and (card := card_of(tensor)) is not HOST:
        return torch.device("cuda", card) if name == "device" else name == "is_cuda"
    return getter(tensor)


def _move(method, tensor, args, kwargs):
    source = card_of(tensor)
    target = {"to": source, "cpu": HOST, "cuda": card_named(None)}[method]
    dtype = tensor.dtype
    non_blocking = kwargs.get("non_blocking", next((a for a in args if type(a) is bool), False))
    for argument in (*args, kwargs.get("device"), kwargs.get("dtype")):
        if isinstance(argument, torch.Tensor):
            target, dtype = card_of(argument), argument.dtype
        elif isinstance(argument, str | torch.device):
            target = _place_named(argument)
        elif isinstance(argument, torch.dtype):
            dtype = argument
    if target == source:
        return _put_on(target, tensor.to(dtype, copy=kwargs.get("copy", False)))
    if HOST in (source, target) and not non_blocking:
        machine.wait(method)
    if target is not HOST:
        machine.allocate(tensor.nbytes)
    return _put_on(target, tensor.to(dtype, copy=True))


def _create(function, args, kwargs):
    place = _place_named(kwargs["device"])
    if place is HOST:
        return function(*args, **kwargs)
    created = function(*args, **kwargs | {"device": "cpu"})
    machine.allocate(created.nbytes)
    # `as_tensor` may share the memory that it was given, which must stay on the host.
    return _put_on(place, created.clone() if function is torch.as_tensor else created)


def _compute(name, function, args, kwargs):
    tensors = _tensors_in([args, [*kwargs.values()]])
    cards = {card_of(tensor) for tensor in tensors} - {HOST}
    if not cards:
        return function(*args, **kwargs)
    if name in ("numpy", "__array__"):
        if not kwargs.get("force"):
            raise TypeError("a tensor on a GPU cannot become an array: copy it to the CPU first")
        return _move("cpu", args[0], (), {}).numpy(force=True)
    if name in ("copy_", "_foreach_copy_"):
        if HOST in map(card_of, tensors) and not kwargs.get("non_blocking"):
            machine.wait(name)
        return function(*args, **kwargs)

    is_indexing = name in _INDEXING and card_of(args[0]) is not HOST
    indices = _tensors_in(args[1]) if is_indexing else []
    _check_one_device(name, [each for each in tensors if not any(each is i for i in indices)])
    _check_kernel_exists(name, args, indices)
    if name in _WAITING or any(i.dtype == torch.bool or card_of(i) is HOST for i in indices):
        machine.wait(name)
    return _put_on(cards.pop(), function(*args, **kwargs))


def _check_one_device(name, tensors):
    """A single number may stay on the host, unless it is to be joined to others."""
    joins = name in ("cat", "stack")
    places = {card_of(t) for t in tensors if joins or t.ndim or card_of(t) is not HOST}
    if len(places) > 1:
        raise RuntimeError(f"{name} needs all its tensors on one device, but they are on {places}")


def _check_kernel_exists(name, args, indices):
    if name == "__getitem__" and indices and args[0].dtype in _UNSIGNED:
        raise NotImplementedError(f"CUDA cannot index a tensor of {args[0].dtype} with a tensor")
    if name in ("gru", "lstm") and not all(each.is_contiguous() for each in _tensors_in(args[1])):
        raise RuntimeError(f"cuDNN needs the hidden state of {name} to be contiguous")


def _place_named(device):
    return card_named(device) if torch.device(device).type == "cuda" else HOST


def _put_on(place, result):
    for tensor in _tensors_in(result):
        if not tensor.is_sparse:
            tensor.untyped_storage().card = place
    return result


def _tensors_in(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []
