"""Decides how an actor or a learner runs its functions, and says why."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from millpond_core.execution.runner import Runner, compiler_failure
from millpond_core.execution.settings import Compile
from millpond_core.execution.static import why_not_static

log = logging.getLogger("millpond")

_GAINS_OF_STATIC_CODE = {
    "cpu": "static code is compiled in a long run, which about doubles a small network's speed",
    "cuda": "static code runs as a CUDA graph, which launches all its kernels with one call",
}

_already_compiled: set[tuple[type, str]] = set()


class Workload(NamedTuple):
    """A rough forecast of what compiling on a CPU would cost and save in one run."""

    calls: float = 0
    seconds_saved_per_call: float = 0
    seconds_to_compile: float = 0


def choose_runner(
    key: str,
    setting: Compile,
    device: torch.device,
    owners: Sequence[object],
    workload: Workload,
    methods: Mapping[type, Sequence[str]],
    why_never_recorded: str | None = None,
) -> Runner:
    """Returns the runner that a config asks for, and logs its execution with the reason.

    Args:
        key: The dotted name of the key `compile`, for the log.
        setting: Its value.
        device: Where the code runs.
        owners: The algorithm, if there is one, and the modules that the code uses.
        workload: The forecast for the run.
        methods: What goes through `torch.compile` if `setting` is true for code that is not static.
        why_never_recorded: Why the code could not be recorded even if it were static, or None.
    """
    runner = Runner(device)
    obstacle = why_never_recorded or why_not_static(owners)
    if setting is False:
        reason = f"{key} is false"
    elif obstacle and setting is True:
        reason = f"{key} is true, and {obstacle}, so torch.compile takes what it can"
        if failure := _compile_methods(methods, device):
            log.warning('execution falls back to "eager", because %s', failure)
            reason = failure
        else:
            runner.execution = "compiled"
    elif why_never_recorded:
        reason = why_never_recorded
    elif obstacle:
        reason = f"{obstacle}; {_GAINS_OF_STATIC_CODE[device.type]}"
    elif setting is True:
        runner, reason = Runner(device, owners, fuses=True), f"{key} is true"
    elif device.type == "cuda":
        runner, reason = Runner(device, owners), "the code is static and runs on a GPU"
    elif workload.calls * workload.seconds_saved_per_call > workload.seconds_to_compile:
        runner, reason = Runner(device, owners, fuses=True), "the run is long enough to repay it"
    else:
        reason = f"the run is too short to repay compiling; {key} = true compiles it even so"
    log.info('execution is "%s", because %s', runner.execution, reason)
    return runner


def _compile_methods(methods: Mapping[type, Sequence[str]], device: torch.device) -> str | None:
    """Puts methods through `torch.compile`. Returns why that cannot be done, or None if it can.

    They are replaced in their class, for this whole process. A compiled method on an instance would
    be shared by a copy of it, such as a target network, and would use the wrong weights there.
    """
    try:
        torch.compile(lambda ones: ones + ones)(torch.ones(2, device=device))
    except Exception as error:
        return compiler_failure(error)
    for kind, names in methods.items():
        for name in names:
            if hasattr(kind, name) and (kind, name) not in _already_compiled:
                setattr(kind, name, _compiled_method(getattr(kind, name)))
                _already_compiled.add((kind, name))
    return None


def _compiled_method(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps it once more, since a graph break loses the `self` of a method that is compiled."""
    function = torch.compile(method, dynamic=False)
    return lambda self, *arguments, **keywords: function(self, *arguments, **keywords)
