"""Traces a function whole, with any backward pass and optimiser in it, and compiles it.

Torch's compiler takes seconds to import, so this module imports it only as it compiles.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from millpond_core.execution import rewrites
from millpond_core.execution.cuda_graph import FlatFunction, between_graphs

_OPTIONS = {
    "fallback_random": True,  # It then draws the numbers that eager code would.
    "pattern_matcher": False,  # It would undo some of the rewrites.
    "compile_threads": 1,  # A pool of processes would outlive a service that is killed.
}

_UNTRACED: dict[str, Callable[[Tensor], None]] = {}
# While a function is traced, this holds a tensor that every untraced call is said to change. That
# keeps the compiler from reordering or dropping those calls.
_order: ContextVar[Tensor | None] = ContextVar("order", default=None)
_is_a_trial: ContextVar[bool] = ContextVar("is_a_trial", default=False)


def _call_untraced(tensor: Tensor, order: Tensor, name: str) -> None:
    if not _is_a_trial.get():
        between_graphs(_UNTRACED[name], tensor)


_library = torch.library.Library("millpond", "FRAGMENT")
_library.define("call_untraced(Tensor(a!) tensor, Tensor(b!) order, str name) -> ()")
_library.impl("call_untraced", _call_untraced, "CompositeExplicitAutograd")
_library.impl("call_untraced", lambda *_: None, "Meta")


def untraced(operation: Callable[[Tensor], None]) -> Callable[[Tensor], None]:
    """Decorates a function that changes a tensor in place and cannot be recorded, as a collective.

    Compiled code and CUDA graphs call it as Python, between the parts that they have recorded.
    """
    _UNTRACED[operation.__qualname__] = operation

    def call(tensor: Tensor) -> None:
        if (order := _order.get()) is None:
            between_graphs(operation, tensor)
        else:
            torch.ops.millpond.call_untraced(tensor, order, operation.__qualname__)

    return call


def compiled(function: FlatFunction, examples: list[Tensor]) -> FlatFunction:
    """Compiles a function for contiguous tensors like `examples`. No tensor changes meanwhile.

    The result reads and writes the very tensors that the function reaches by itself, such as
    weights and an optimiser's state.
    """
    with warnings.catch_warnings(action="ignore"):
        import torch._inductor

        # An example that is a view, or that is given twice, would leave its mark on the trace.
        examples = [each.clone(memory_format=torch.contiguous_format) for each in examples]
        graph, state = _with_state_as_inputs(_traced(function, examples))
        with torch.no_grad():
            kernel = torch._inductor.compile(graph, [*state, *examples], dict(_OPTIONS))
    with_state = partial(kernel, *state)
    _try_out(partial(with_state, *examples), state, examples[0].device)
    return lambda *inputs: with_state(*map(Tensor.contiguous, inputs))


def _try_out(call: Callable[[], object], state: list[Tensor], device: torch.device) -> None:
    """Makes one call and undoes it, so that faulty code fails while eager code can take over."""
    token = _is_a_trial.set(True)
    try:
        with undone(state, device):
            call()
    finally:
        _is_a_trial.reset(token)


@contextmanager
def undone(tensors: Iterable[Tensor], device: torch.device) -> Iterator[None]:
    """Puts the tensors and the random generators back as they were, when the block ends."""
    before = {each: each.clone() for each in tensors}
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        for tensor, values in before.items():
            if not tensor.equal(values):
                tensor.detach().copy_(values)


class _PlainLstms(TorchFunctionMode):
    """Has an LSTM traced as plain operations, since Inductor cannot run oneDNN's."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch.backends.mkldnn.flags(False) if function is torch.lstm else nullcontext():
            return function(*args, **kwargs or {})


def _traced(function: FlatFunction, examples: list[Tensor]) -> torch.fx.GraphModule:
    from torch.fx.experimental.proxy_tensor import make_fx

    def in_order(*inputs: Tensor) -> list[Tensor]:
        token = _order.set(torch.zeros(1, device=examples[0].device))
        try:
            with _PlainLstms():
                return function(*inputs)
        finally:
            _order.reset(token)

    table = rewrites.for_a_cpu() if examples[0].is_cpu else {}
    trace = make_fx(in_order, table, tracing_mode="fake", _allow_non_fake_inputs=True)
    graph: torch.fx.GraphModule = trace(*examples)
    return graph


def _with_state_as_inputs(
    module: torch.fx.GraphModule,
) -> tuple[torch.fx.GraphModule, list[Tensor]]:
    """Makes the tensors that a trace took for constants its first inputs. Returns those too."""
    graph = module.graph
    first = next(iter(graph.nodes))
    inputs: dict[int, torch.fx.Node] = {}
    tensors: list[Tensor] = []
    for node in list(graph.find_nodes(op="get_attr")):
        tensor = getattr(module, str(node.target))
        if id(tensor) not in inputs:
            with graph.inserting_before(first):
                inputs[id(tensor)] = graph.placeholder(f"state_{len(tensors)}")
            tensors.append(tensor.detach())
        node.replace_all_uses_with(inputs[id(tensor)])
        graph.erase_node(node)
    return torch.fx.GraphModule({}, graph), tensors
