"""Fields compressed step by step, so that any step can be stored, moved or read alone.

Compressed steps are an array of objects, each the `bytes` of one LZ4 block. A step that LZ4 cannot
shrink is kept as it is, and is known by having its full size.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias

import cramjam
import lz4.block
import numpy as np

from millpond_core.arrays import DTYPES, Array, as_bytes
from millpond_core.spec import Field, Spec
from millpond_core.tree import Path, dotted

Choice: TypeAlias = Literal["auto"] | Sequence[str]
"""Of the fields to compress: those where it pays, or those with these names or prefixes."""

SMALLEST, LARGEST = 128, 1 << 30
"""The bytes of a step that can be compressed at all."""
BLOCK_OVERHEAD = 56  # what Python spends on holding a block
_WORTH_TRYING, _WORTH_KEEPING = 512, 0.5
_PROBED_STEPS = 8


class Packed(NamedTuple):
    """A compressed column, with what each of its blocks holds."""

    blocks: Array
    field: Field

    def unpacked(self) -> Array:
        """Raises ValueError unless each block holds exactly one step."""
        size = self.field.nbytes
        steps = np.empty(self.blocks.size * size, np.uint8)
        view = steps.data
        for start, block in zip(range(0, len(steps), size), self.blocks.flat, strict=True):
            _expand(block, view[start : start + size])
        return steps.view(DTYPES[self.field.dtype]).reshape(*self.blocks.shape, *self.field.shape)


def is_packed(array: Array) -> bool:
    return array.dtype.hasobject


def pack(steps: Array, field: Field) -> Array:
    """[..., *field.shape] as blocks of shape [...]."""
    blocks = [_block(step) for step in as_bytes(steps).reshape(-1, field.nbytes)]
    return as_objects(blocks).reshape(steps.shape[: steps.ndim - len(field.shape)])


def as_objects(blocks: Sequence[bytes]) -> Array:
    return np.fromiter(blocks, object, len(blocks))


def check_block(block: bytes, size: int) -> None:
    """Raises ValueError unless it is a bare block of `size` bytes."""
    try:
        _check_size(len(block if len(block) == size else lz4.block.decompress(block, size)), size)
    except lz4.block.LZ4BlockError as error:
        raise ValueError(error) from None


def probe(steps: Array, field: Field) -> float:
    """The share of their size that some of these steps take when compressed."""
    lead = steps.shape if is_packed(steps) else steps.shape[: steps.ndim - len(field.shape)]
    if (count := int(np.prod(lead))) == 0:
        return 1.0
    spread = np.linspace(0, count - 1, min(count, _PROBED_STEPS)).astype(np.int64)
    some = steps[np.unravel_index(spread, lead)]
    blocks = some if is_packed(some) else pack(some, field)
    return (sum(map(len, blocks)) / len(blocks) + BLOCK_OVERHEAD) / field.nbytes


def choose(spec: Spec, choice: Choice, share: Callable[[Path], float]) -> dict[Path, float]:
    """The fields to compress, each with its `share`. A next_X goes with its X."""
    chosen = {}
    for path, field in spec.fields.items():
        if path in spec.pairs or not SMALLEST <= field.nbytes <= LARGEST:
            continue
        if choice == "auto":
            if field.nbytes >= _WORTH_TRYING and (found := share(path)) <= _WORTH_KEEPING:
                chosen[path] = found
        elif any(dotted(path[: depth + 1]) in choice for depth in range(len(path))):
            chosen[path] = share(path)
    return chosen | {path: chosen[base] for path, base in spec.pairs.items() if base in chosen}


def _expand(block: bytes, step: memoryview) -> None:
    """cramjam writes in place, which saves two copies. It would let a block start with its size,
    and so is not what checks a writer's.
    """
    if len(block) == (size := len(step)):
        step[:] = block
        return
    try:
        _check_size(cramjam.lz4.decompress_block_into(block, step, size), size)
    except cramjam.DecompressionError as error:
        raise ValueError(error) from None


def _check_size(found: int, size: int) -> None:
    if found != size:
        raise ValueError(f"a block holds {found} bytes, and not {size}")


def _block(step: Array) -> bytes:
    block: bytes = lz4.block.compress(step, store_size=False)
    return block if len(block) < len(step) else step.tobytes()
