"""Which code is static, and the checks of that promise.

Code is static if it keeps no Python state and does not branch on a tensor. Only such code may be
recorded, because a recording repeats the tensor operations of one call and none of its Python.
"""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from millpond_core.errors import ConfigError
from millpond_core.execution.python_state import PythonState

T = TypeVar("T")

_TORCH = Path(torch.__file__).parent
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_READS = {
    *("item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "__array__"),
    *("__bool__", "__int__", "__float__", "__index__", "__repr__", "__format__"),
}
_VARYING_SHAPES = {"nonzero", "argwhere", "masked_select", "unique", "bincount"}


def why_not_static(owners: Iterable[object]) -> str | None:
    """Names the first thing that keeps code from being recorded, or returns None if nothing does.

    Args:
        owners: The objects whose methods the code calls: modules, and any algorithm and optimisers.
    """
    for part in _parts(owners):
        kind = type(part)
        if isinstance(part, torch.optim.Optimizer):
            return f"torch's {kind.__name__} keeps Python state, unlike make_optimizer's Adam"
        # A subclass does not inherit the promise, since it may add anything.
        if not (vars(kind).get("static") is True or kind.__module__.startswith("torch.")):
            return f"{kind.__name__} does not say static = True"
        if isinstance(part, nn.Module) and _has_a_hook(part):
            return f"a {kind.__name__} has a hook"
    return None


def checked_call(
    function: Callable[[], T], owners: Sequence[object], device: torch.device
) -> tuple[T, PythonState]:
    """Calls static code eagerly, and watches it.

    Returns:
        Its result, and the Python state that it read, which must not change from now on.

    Raises:
        ConfigError: The code is not static. The message names the line.
    """
    state = PythonState(list(_parts(owners)), _files_of(owners), refuse=_refuse)
    host_generator = torch.get_rng_state()
    profiler = sys.getprofile()
    sys.setprofile(state.note_call)
    try:
        with _NoReads(owners):
            result = function()
    finally:
        sys.setprofile(profiler)
    state.check()
    if device.type == "cuda" and not host_generator.equal(torch.get_rng_state()):
        _refuse("it draws random numbers on the CPU", "Draw them with the device of its inputs")
    return result, state


def line_to_blame(frames: Sequence[traceback.FrameSummary], owners: Sequence[object]) -> str:
    """Returns the innermost line of a stack that is in a file of the owners' classes."""
    files = _files_of(owners)
    frame = next((each for each in reversed(frames) if each.filename in files), frames[-1])
    return f"{frame.filename}, line {frame.lineno} ({frame.line})"


class _NoReads(TorchFunctionMode):
    """Refuses the calls whose results, or whose results' shapes, Python could branch on."""

    def __init__(self, owners: Sequence[object]) -> None:
        super().__init__()
        self._owners = owners

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if name in _READS:
            self._refuse_line("reads a tensor's value", "Use torch.where in place of a branch")
        elif name in _VARYING_SHAPES or (name == "__getitem__" and _has_a_mask(args[1])):
            self._refuse_line("makes a tensor whose shape varies", "Multiply by the mask instead")
        return function(*args, **kwargs or {})

    def _refuse_line(self, fault: str, cure: str) -> None:
        frames = [each for each in traceback.extract_stack() if each.filename != __file__]
        innermost = Path(frames[-1].filename)
        if innermost.is_relative_to(_TORCH / "nn"):
            return  # Torch's layers have made no promise. The recording fails, and eager code runs.
        if innermost.is_relative_to(_TORCH / "distributions"):
            cure = "Give the distribution validate_args=False"
        _refuse(f"{line_to_blame(frames, self._owners)} {fault}", cure)


def _refuse(fault: str, cure: str) -> None:
    raise ConfigError(
        f"code that says static = True cannot be recorded, because {fault}. "
        f"{cure}, or remove static = True to have the code run eagerly"
    )


def _has_a_mask(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return any(isinstance(each, Tensor) and each.dtype == torch.bool for each in parts)


def _has_a_hook(module: nn.Module) -> bool:
    own = [getattr(module, name) for name in _HOOKS]
    of_all_modules = [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]
    of_weights = [each._backward_hooks for each in module.parameters(recurse=False)]
    return any([*own, *of_all_modules, *of_weights]) or "forward" in vars(module)


def _parts(owners: Iterable[object]) -> Iterator[object]:
    for owner in owners:
        yield from owner.modules() if isinstance(owner, nn.Module) else [owner]


def _files_of(owners: Iterable[object]) -> set[str]:
    """Returns the files that define the owners' classes, other than torch's."""
    classes = {base for part in _parts(owners) for base in type(part).__mro__}
    methods = [
        inspect.unwrap(m) for c in classes for m in vars(c).values() if inspect.isfunction(m)
    ]
    files = {each.__code__.co_filename for each in methods if inspect.isfunction(each)}
    return {each for each in files if not Path(each).is_relative_to(_TORCH)}
