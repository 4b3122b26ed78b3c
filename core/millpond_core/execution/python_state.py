"""Finds the Python values that some functions use, and notices when one of those changes.

It sees globals, variables of enclosing functions, the attributes that are named of those and of
modules, and all that is inside the containers and helper objects among them. It does not see what
hides behind a call into another file or into C.
"""

import dis
import inspect
import linecache
import operator
import pickle
import random
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from types import CodeType, FrameType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from torch import nn

_CONTAINERS = (list, dict, set, deque, np.ndarray)
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_RANDOM_SOURCES = (random, np.random, np.random.default_rng)
_PLAIN = (bool, int, float, str, bytes, type(None), np.generic)
_BETWEEN_LOOKUPS = ("COPY", "EXTENDED_ARG", "PUSH_NULL")
_CURE = "Keep such state in a tensor that is changed in place, and draw random numbers with torch"


class _Use(NamedTuple):
    """A variable or an attribute that a line uses, and what it held at the time."""

    namespace: Mapping[str, Any]
    name: str
    value: Any
    line: str


class PythonState:
    """Give `note_call` to `sys.setprofile` for one call of the code, and `check` after that.

    Args:
        parts: The algorithm and the modules whose code is watched.
        files: The files that define their classes. Only functions of these are looked at.
        refuse: Is called with the fault and its cure when something has changed.
    """

    def __init__(
        self, parts: Collection[object], files: Collection[str], refuse: Callable[[str, str], None]
    ) -> None:
        self._part_ids = set(map(id, parts))
        self._source_modules = {base.__module__ for part in parts for base in type(part).__mro__}
        self._source_modules.discard("builtins")
        self._files = files
        self._refuse = refuse
        self._seen: set[tuple[object, ...]] = set()
        self._uses: dict[tuple[int, str], _Use] = {}
        # By its id, this has each container or generator, with its contents and its first use.
        self._holders: dict[int, tuple[Any, list[Any], _Use]] = {}
        self._weights: list[tuple[nn.Parameter, bool]] = []
        for module in (each for each in parts if isinstance(each, nn.Module)):
            self._note_layer(module)

    def note_call(self, frame: FrameType, event: str, _: Any) -> None:
        """Remembers what a function that is about to run will use."""
        code = frame.f_code
        if event != "call" or code.co_filename not in self._files or code.co_name == "__init__":
            return
        # These are the function's variables that outlive the call.
        lasting = {
            name: value
            for name, value in frame.f_locals.items()
            if id(value) in self._part_ids or name in code.co_freevars
        }
        call = code, *(id(each) for each in lasting.values() if id(each) in self._part_ids)
        if call in self._seen:
            return
        self._seen.add(call)
        namespace: Mapping[str, Any] | None = None
        value = None
        for instruction, name, line in _instructions(code):
            if instruction in ("LOAD_GLOBAL", "STORE_GLOBAL"):
                namespace = frame.f_globals
            elif instruction == "STORE_DEREF" and name in code.co_freevars:
                self._refuse(f'{_describe(code, line)} changes "{name}"', _CURE)
            elif "LOAD_FAST" in instruction or instruction == "LOAD_DEREF":
                namespace = lasting
            elif instruction in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
                namespace = _namespace_with(name, value)
            else:
                namespace = None
            value = namespace.get(name) if namespace is not None else None
            if any(value is each for each in _RANDOM_SOURCES):
                self._refuse(f"{_describe(code, line)} draws random numbers without torch", _CURE)
            if namespace is not None and name in namespace:
                self._note(_Use(namespace, name, value, _describe(code, line)))

    def check(self) -> None:
        """Refuses the first value that is no longer what it was. Each replay calls this."""
        for namespace, name, value, line in self._uses.values():
            if (now := namespace.get(name)) is not value and not _are_equal(now, value):
                self._refuse_change(name, line)
        for holder, contents, use in self._holders.values():
            now = _contents(holder)
            is_the_same = len(now) == len(contents) and (
                all(map(operator.is_, now, contents)) or all(map(_are_equal, now, contents))
            )
            if not is_the_same:
                self._refuse_change(use.name, use.line)
        if any(weight.requires_grad != did for weight, did in self._weights):
            self._refuse("a weight's requires_grad has changed", "Multiply its loss by a tensor")

    def _refuse_change(self, name: str, line: str) -> None:
        self._refuse(f'{line} uses "{name}", which changes from call to call', _CURE)

    def _note_layer(self, module: nn.Module) -> None:
        """Notes the weights of any module, and the settings of one of torch's, such as `p`."""
        self._weights += [(each, each.requires_grad) for each in module.parameters(recurse=False)]
        if type(module).__module__.startswith("torch.") and not isinstance(module, nn.RNNBase):
            for name, value in vars(module).items():
                if type(value) is float:
                    self._note(_Use(vars(module), name, value, f"a {type(module).__name__}"))

    def _note(self, use: _Use) -> None:
        value = use.value
        is_code = inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value)
        # Millpond sets a module's mode itself, in the same way for each call.
        if not (is_code or use.name == "training"):
            self._uses.setdefault((id(use.namespace), use.name), use)
        # A function such as `random.random` is a method of the generator that it draws from.
        self._note_contents(value.__self__ if _is_a_draw(value) else value, use)

    def _note_contents(self, holder: Any, use: _Use) -> None:
        is_a_helper = type(holder).__module__ in self._source_modules or isinstance(
            holder, SimpleNamespace
        )
        if is_a_helper and not (id(holder) in self._part_ids or isinstance(holder, nn.Module)):
            holder = getattr(holder, "__dict__", holder)
        if isinstance(holder, _CONTAINERS + _GENERATORS) and id(holder) not in self._holders:
            contents = list(_contents(holder))
            self._holders[id(holder)] = holder, contents, use
            for each in contents:
                self._note_contents(each, use)


def _instructions(code: CodeType) -> Iterator[tuple[str, Any, int]]:
    """Yields each instruction's name, the last name that it looks up, and its line."""
    for each in dis.get_instructions(code):
        if each.opname not in _BETWEEN_LOOKUPS:
            # Newer Pythons load two local variables with one instruction.
            name = each.argval[-1] if each.opname.count("FAST") == 2 else each.argval
            yield each.opname, name, (each.positions and each.positions.lineno) or 0


def _namespace_with(name: str, owner: Any) -> Mapping[str, Any] | None:
    """Returns the dict in which an object keeps an attribute, without running any of its code."""
    namespaces = [getattr(owner, "__dict__", {})]
    if isinstance(owner, nn.Module):
        namespaces += [owner._parameters, owner._buffers, owner._modules]
    namespaces += map(vars, type(owner).__mro__)
    return next((each for each in namespaces if name in each), None)


def _contents(holder: Any) -> Collection[Any]:
    """Returns the items of a container, or the state of an array or of a generator."""
    if isinstance(holder, dict):
        return holder.values()
    return holder if isinstance(holder, (list, set, deque)) else [pickle.dumps(holder)]


def _are_equal(now: Any, before: Any) -> bool:
    return now is before or (isinstance(now, _PLAIN) and bool(now == before))


def _is_a_draw(value: Any) -> bool:
    return callable(value) and isinstance(getattr(value, "__self__", None), _GENERATORS)


def _describe(code: CodeType, line: int) -> str:
    return f"{code.co_filename}, line {line} ({linecache.getline(code.co_filename, line).strip()})"
