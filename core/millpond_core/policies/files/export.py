"""Writes a policy's deterministic actions as a file that runs without Millpond.

Inputs and outputs are named, and each has a leading axis of any size for the batch.

| Inputs | Outputs |
| --- | --- |
| `obs`, or `obs.NAME` for each entry | `action`, or `action.NAME` for each part |
| With memory: `state.NAME`, and the flags `episode_start` | With memory: `next_state.NAME` |

Torch's exporters record the file and the line that each operation came from. Both are removed.
"""

import copy
import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.distributions import Distribution

from millpond_core.data.tree import KeyPath, dotted, flatten, nest
from millpond_core.errors import ConfigError, MillpondError
from millpond_core.policies.base import Policy, act_for_env, needed_space
from millpond_core.policies.spaces.entries import entries, real_bounds
from millpond_core.system.files import write_atomically

Tensors = dict[str, Tensor]

_EPISODE_START = "episode_start"
_ONNX_PACKAGES = ("onnx", "onnxscript", "onnxruntime")
_ORIGINS = ("stack_trace", "nn_module_stack", "source_fn_stack", "from_node")


class _Deployed(nn.Module):
    """Maps named inputs to named outputs."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy
        self._obs_paths = list(entries(needed_space(policy)))
        self._state_paths = list(flatten(policy.initial_state(1)))

    def forward(self, inputs: Tensors) -> Tensors:
        obs = nest({path: inputs[_name("obs", path)].clone() for path in self._obs_paths})
        state = nest({path: inputs[_name("state", path)] for path in self._state_paths})
        action, state = act_for_env(self.policy, obs, state, inputs.get(_EPISODE_START), True)
        return _named("action", action) | _named("next_state", state)


@contextmanager
def _without_validation() -> Iterator[None]:
    """Stops every distribution from checking its arguments, which branches on their values."""
    default = Distribution._validate_args
    # Unlike torch's own switch, a property also overrides an explicit validate_args=True.
    Distribution._validate_args = property(lambda _: False, lambda *_: None)  # type: ignore[assignment]
    try:
        yield
    finally:
        Distribution._validate_args = default


@_without_validation()
def export_policy(policy: Policy, path: Path) -> tuple[Tensors, Tensors]:
    """Writes a .onnx or a .pt2 file, once it has given the policy's own results on a trial batch.

    Returns:
        The inputs and the outputs of that trial.

    Raises:
        ConfigError: The path has another suffix or cannot be written, or an extra is missing.
        MillpondError: Torch cannot export this policy, or the export acts otherwise.
    """
    if path.suffix not in _EXPORTERS:
        raise ConfigError(f"cannot export to {path}: its name must end in .onnx or .pt2")
    if path.suffix == ".onnx" and not all(map(find_spec, _ONNX_PACKAGES)):
        raise ConfigError("exporting to ONNX needs an extra: pip install 'millpond[onnx]'")
    if type(policy).act is Policy.act:
        raise ConfigError(f'policy "{policy.settings.kind}" does not act, so it cannot be exported')
    module = _Deployed(copy.deepcopy(policy).cpu()).eval().requires_grad_(False)
    example = _random_inputs(module.policy, count=3)
    trial = _random_inputs(module.policy, count=5)
    expected = module(trial)
    try:
        with _quietly():
            data, run = _EXPORTERS[path.suffix](module, example)
            found = run(trial)
    except Exception as error:
        raise MillpondError(
            f"torch cannot export this policy to {path.suffix}. Its act() must use only torch's "
            "operations, not branch on a tensor's values, and take the batch's size from shape[0] "
            f"instead of len():\n{error}"
        ) from None
    for name, tensor in expected.items():
        if not np.allclose(found[name], tensor, rtol=1e-3, atol=1e-4, equal_nan=True):
            raise MillpondError(
                f'the exported "{name}" differs from the policy\'s, so nothing was written: '
                "with deterministic=True, act() must depend only on its arguments"
            )
    try:
        write_atomically(path, data)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None
    return trial, expected


def _as_program(module: _Deployed, example: Tensors) -> torch.export.ExportedProgram:
    batch = torch.export.Dim("batch")
    shapes = {name: {0: batch} for name in example}
    program = torch.export.export(module, (example,), dynamic_shapes=(shapes,))
    for graph in program.graph_module.modules():
        if isinstance(graph, torch.fx.GraphModule):
            for node in graph.graph.nodes:
                node.meta = {key: each for key, each in node.meta.items() if key not in _ORIGINS}
            graph.recompile()
    return program


def _to_pt2(module: _Deployed, example: Tensors) -> tuple[bytes, Callable[[Tensors], Any]]:
    file = io.BytesIO()
    torch.export.save(_as_program(module, example), file)
    return file.getvalue(), torch.export.load(io.BytesIO(file.getvalue())).module()


def _to_onnx(module: _Deployed, example: Tensors) -> tuple[bytes, Callable[[Tensors], Any]]:
    import onnxruntime
    from onnxscript.ir.passes.common import ClearMetadataAndDocStringPass

    outputs = list(module(example))
    exported = torch.onnx.export(
        _as_program(module, example), input_names=list(example), output_names=outputs, verbose=False
    )
    assert exported is not None
    ClearMetadataAndDocStringPass()(exported.model)
    data = exported.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])

    def run(inputs: Tensors) -> dict[str, Any]:
        arrays = {name: tensor.numpy() for name, tensor in inputs.items()}
        return dict(zip(outputs, session.run(outputs, arrays), strict=True))

    return data, run


_EXPORTERS = {".onnx": _to_onnx, ".pt2": _to_pt2}


def _random_inputs(policy: Policy, count: int) -> Tensors:
    inputs = {}
    for seed, (path, space) in enumerate(entries(needed_space(policy)).items()):
        dtype = space.dtype
        if isinstance(space, spaces.Box):
            space = spaces.Box(*real_bounds(space), dtype=np.float64)
        space = copy.deepcopy(space)
        space.seed(100 * count + seed)
        draws = np.array([space.sample() for _ in range(count)])
        draws = draws if dtype.kind == "f" else np.rint(draws)
        inputs[_name("obs", path)] = torch.from_numpy(draws.astype(dtype))
    if state := _named("state", policy.initial_state(count)):
        inputs |= {name: tensor.detach().clone() for name, tensor in state.items()}
        inputs[_EPISODE_START] = torch.arange(count) == 0
    return inputs


def _name(root: str, path: KeyPath) -> str:
    return dotted((root, *path))


def _named(root: str, tree: Any) -> Tensors:
    return {_name(root, path): leaf for path, leaf in flatten(tree).items()}


@contextmanager
def _quietly() -> Iterator[None]:
    """Hides the exporters' remarks on their own internals."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
