"""Fields compressed step by step, so that any step can be stored, moved or read alone.

Compressed steps are an array of objects, each the `bytes` of one LZ4 block. A step that LZ4 cannot
shrink is kept as it is, and is known by having its full size.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias

import cramjam
import lz4.block
import numpy as np

from millpond_core.data.arrays import DTYPES, Array, as_bytes
from millpond_core.data.spec import Field, Spec
from millpond_core.data.tree import KeyPath, dotted

Choice: TypeAlias = Literal["auto"] | Sequence[str]
"""Which fields to compress: those where it pays, or those with these names or prefixes."""

# A field can be compressed only if the bytes of one step lie between these.
SMALLEST = 128
LARGEST = 1 << 30

# "auto" compresses a field of at least this many bytes a step, if it shrinks to this ratio.
_AUTO_BYTES = 512
_AUTO_RATIO = 0.5

BLOCK_OVERHEAD = 56  # The bytes that Python spends on holding a block.
_PROBED_STEPS = 8


class Packed(NamedTuple):
    """A compressed column, with what each of its blocks holds."""

    blocks: Array
    field: Field

    def unpacked(self) -> Array:
        """Returns the steps as a plain array. Raises ValueError unless each block is one step."""
        size = self.field.nbytes
        steps = np.empty(self.blocks.size * size, np.uint8)
        view = steps.data
        for start, block in zip(range(0, len(steps), size), self.blocks.flat, strict=True):
            _expand(block, view[start : start + size])
        return steps.view(DTYPES[self.field.dtype]).reshape(*self.blocks.shape, *self.field.shape)


def is_packed(array: Array) -> bool:
    """Says whether the array holds compressed blocks."""
    return array.dtype.hasobject


def pack(steps: Array, field: Field) -> Array:
    """Compresses steps of shape [..., *field.shape] into blocks of shape [...]."""
    blocks = [_block(step) for step in as_bytes(steps).reshape(-1, field.nbytes)]
    return as_objects(blocks).reshape(steps.shape[: steps.ndim - len(field.shape)])


def as_objects(blocks: Sequence[bytes]) -> Array:
    return np.fromiter(blocks, object, len(blocks))


def check_block(block: bytes, size: int) -> None:
    """Raises ValueError unless `block` is a bare LZ4 block that expands to `size` bytes."""
    try:
        if len(block) != size:
            _check_size(len(lz4.block.decompress(block, size)), size)
    except lz4.block.LZ4BlockError as error:
        raise ValueError(error) from None


def probe(steps: Array, field: Field) -> float:
    """Estimates a field's compression ratio, its compressed over its raw size, from a few steps."""
    lead = steps.shape if is_packed(steps) else steps.shape[: steps.ndim - len(field.shape)]
    if (count := int(np.prod(lead))) == 0:
        return 1.0
    spread = np.linspace(0, count - 1, min(count, _PROBED_STEPS)).astype(np.int64)
    some = steps[np.unravel_index(spread, lead)]
    blocks = some if is_packed(some) else pack(some, field)
    return (sum(map(len, blocks)) / len(blocks) + BLOCK_OVERHEAD) / field.nbytes


def choose(
    spec: Spec, choice: Choice, ratio_of: Callable[[KeyPath], float]
) -> dict[KeyPath, float]:
    """Returns the fields to compress, each with its compression ratio. A next_X goes with its X."""
    chosen = {}
    for path, field in spec.fields.items():
        if path in spec.pairs or not SMALLEST <= field.nbytes <= LARGEST:
            continue
        if choice == "auto":
            if field.nbytes >= _AUTO_BYTES and (ratio := ratio_of(path)) <= _AUTO_RATIO:
                chosen[path] = ratio
        elif any(dotted(path[: depth + 1]) in choice for depth in range(len(path))):
            chosen[path] = ratio_of(path)
    return chosen | {path: chosen[base] for path, base in spec.pairs.items() if base in chosen}


def _expand(block: bytes, step: memoryview) -> None:
    """Expands a block into `step`.

    Unlike lz4, cramjam writes in place, which makes sampling frames about a quarter faster. It also
    accepts a block that starts with its size, so `check_block` checks a writer's blocks with lz4.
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
