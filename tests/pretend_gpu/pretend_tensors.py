"""Makes CPU tensors say that they are on a card, and refuse what a CUDA tensor refuses."""

from contextlib import contextmanager

import torch
from pretend_cuda import card_named, current_stream, machine
from pretend_driver import tensor_of
from pretend_kernels import Kernels, outside_kernels
from pretend_memory import (
    HOST,
    card_of,
    first_card_of,
    has_new_memory,
    is_pinned,
    pin,
    put_on,
    tensors_in,
)
from pretend_operations import COPIES
from pretend_recording import poison
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext, _device_constructors

_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
_INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}
_FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}
_READING_MEMORY_DIRECTLY = {"tolist", "__repr__"}
_BACKWARD_PASSES = {"backward", "grad"}
_NOT_ABOUT_DATA = {"_parse_to", "_has_compatible_shallow_copy_type", "__set__"}
_ATTRIBUTE_READS = {
    *("__len__", "dim", "ndimension", "numel", "nelement", "size", "stride", "storage_offset"),
    *("element_size", "is_complex", "is_contiguous", "is_floating_point", "is_inference"),
    *("data_ptr", "untyped_storage", "device"),
}


def streams_told_of(tensor):
    """Returns the streams that `record_stream` has named for this tensor's memory."""
    return vars(tensor.untyped_storage()).setdefault("streams", [])


class CudaRules(TorchFunctionMode):
    """Sees every call of a torch function in the thread that entered it."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(function, "__name__", "")
        if name == "__get__":
            return _attribute(function, args[0])
        if name in _ATTRIBUTE_READS:
            return function(*args, **kwargs)
        if name == "is_pinned":
            return is_pinned(args[0])
        machine.count_call(name)
        pins = kwargs.pop("pin_memory", False)
        with outside_kernels():
            result = _call(name, function, args, kwargs)
        return pin(result) if pins else result


def _attribute(getter, tensor):
    name = getattr(getter.__self__, "__name__", "")
    if name == "grad":
        return put_on(card_of(tensor), getter(tensor))
    if name in ("device", "is_cuda", "is_cpu") and (card := card_of(tensor)) is not HOST:
        return torch.device("cuda", card) if name == "device" else name == "is_cuda"
    return getter(tensor)


def _call(name, function, args, kwargs):
    if name in _NOT_ABOUT_DATA:
        return function(*args, **kwargs)
    if name == "as_tensor" and "__cuda_array_interface__" in getattr(args[0], "__dict__", ()):
        return tensor_of(args[0])
    if name == "pin_memory":
        return args[0] if is_pinned(args[0]) else pin(args[0].clone())
    if name in ("to", "cpu", "cuda"):
        return _move(name, args[0], args[1:], kwargs)
    if kwargs.get("device") is None and (device := _implied_device(name, function, args)):
        kwargs["device"] = device
    if kwargs.get("device") is not None:
        return _create(name, function, args, kwargs)
    return _compute(name, function, args, kwargs)


def _implied_device(name, function, args):
    """Returns the device of a call that names none, or None if the result goes with its inputs."""
    if name == "new_tensor" and (card := card_of(args[0])) is not HOST:
        return torch.device("cuda", card)
    for mode in _get_current_function_mode_stack():
        if isinstance(mode, DeviceContext) and function in _device_constructors():
            return mode.device
    is_from_a_list = name in _FROM_DATA and args and isinstance(args[-1], list | tuple)
    return torch.device("cpu") if is_from_a_list else None


def _move(method, tensor, args, kwargs):
    target = {"to": card_of(tensor), "cpu": HOST, "cuda": card_named(None)}[method]
    dtype = tensor.dtype
    non_blocking = kwargs.get("non_blocking", next((a for a in args if type(a) is bool), False))
    for argument in (*args, kwargs.get("device"), kwargs.get("dtype")):
        if isinstance(argument, torch.Tensor):
            target, dtype = card_of(argument), argument.dtype
        elif isinstance(argument, str | torch.device):
            target = _place_named(argument)
        elif isinstance(argument, torch.dtype):
            dtype = argument
    if target != card_of(tensor):
        return _copy_to(target, method, tensor, dtype, non_blocking)
    with Kernels(method, target):
        return tensor.to(dtype, copy=kwargs.get("copy", False))


def _copy_to(target, call, tensor, dtype, non_blocking=False):
    moved = put_on(target, torch.empty_like(tensor, dtype=dtype, device="cpu"))
    if target is not HOST:
        machine.allocate(moved.nbytes)
    elif non_blocking:
        pin(moved)
    if current_stream().capture:
        poison(moved)
    with Kernels(call, target):
        return moved.copy_(tensor, non_blocking)


def _create(name, function, args, kwargs):
    place = _place_named(kwargs["device"])
    if place is not HOST:
        kwargs["device"] = "cpu"
    if name in _FROM_DATA:
        return _create_from_data(place, name, function, args, kwargs)
    if place is HOST:
        return function(*args, **kwargs)
    with Kernels(name, place, creates=True):
        created = function(*args, **kwargs)
    machine.allocate(created.nbytes)
    return put_on(place, created)


def _create_from_data(place, name, function, args, kwargs):
    """Makes the tensor where its data are, which is the host for numbers, and then moves it."""
    requires_grad = kwargs.pop("requires_grad", False)
    data = args[-1] if args else kwargs.get("data")
    source = first_card_of(tensors_in(data))
    if source is not HOST and isinstance(data, torch.Tensor):
        with Kernels(name, source):
            created = function(*args, **kwargs)
    else:
        if source is not HOST:  # Each tensor in a list is read as a number.
            machine.wait(name)
        created = function(*args, **kwargs)
    if card_of(created) != place:
        created = _copy_to(place, name, created, created.dtype)
    return created.requires_grad_() if requires_grad else created


def _compute(name, function, args, kwargs):
    tensors = tensors_in([args, kwargs])
    if (card := first_card_of(tensors)) is HOST:
        return function(*args, **kwargs)
    if name in ("numpy", "__array__"):
        if not kwargs.get("force"):
            raise TypeError("a tensor on a GPU cannot become an array: copy it to the CPU first")
        return _move("cpu", args[0], (), {}).numpy(force=True)
    if name == "__deepcopy__":  # It copies to a bare storage, which would look like the host's.
        current_stream().queue.finish()
        return put_on(card, function(*args, **kwargs))
    if name in _READING_MEMORY_DIRECTLY:
        machine.wait(name)
        return function(*args, **kwargs)
    if name == "one_hot":
        function = _one_hot

    is_indexing = name in _INDEXING and card_of(args[0]) is not HOST
    indices = tensors_in(args[1]) if is_indexing else []
    if name not in COPIES | _BACKWARD_PASSES:
        _check_one_device(name, [each for each in tensors if not any(each is i for i in indices)])
    _check_kernel_exists(name, args, indices)
    with _autocast_as_on_a_card(), Kernels(name, card):
        result = function(*args, **kwargs)
    if name == "grad":
        for gradient, tensor in zip(result, args[1], strict=False):
            put_on(first_card_of(tensors_in(tensor)), gradient)
    else:
        put_on(card, [each for each in tensors_in(result) if has_new_memory(each, tensors)])
    return result


def _one_hot(tensor, num_classes=-1):
    """The CPU's own reads the classes to check them, which a card's does not."""
    if num_classes == -1:
        num_classes = int(tensor.max()) + 1
    return tensor.new_zeros(*tensor.shape, num_classes).scatter_(-1, tensor[..., None], 1)


@contextmanager
def _autocast_as_on_a_card():
    """Gives the CPU's autocast the settings of CUDA's, for the length of one call."""

    def settings(device):
        return torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)

    def apply(enabled, dtype):
        torch.set_autocast_enabled("cpu", enabled)
        torch.set_autocast_dtype("cpu", dtype)

    before = settings("cpu")
    apply(*settings("cuda"))
    try:
        yield
    finally:
        apply(*before)


def _check_one_device(name, tensors):
    """A single number may stay on the host, unless it is to be joined to others."""
    joins = name in ("cat", "stack")
    places = {card_of(t) for t in tensors if joins or t.ndim or card_of(t) is not HOST}
    if len(places) > 1:
        raise RuntimeError(f"{name} needs all its tensors on one device, but they are on {places}")


def _check_kernel_exists(name, args, indices):
    if name == "__getitem__" and indices and args[0].dtype in _UNSIGNED:
        raise NotImplementedError(f"CUDA cannot index a tensor of {args[0].dtype} with a tensor")
    if name in ("gru", "lstm") and not all(each.is_contiguous() for each in tensors_in(args[1])):
        raise RuntimeError(f"cuDNN needs the hidden state of {name} to be contiguous")


def _place_named(device):
    return card_named(device) if torch.device(device).type == "cuda" else HOST
