"""Fields compressed step by step, so that any step can be stored, moved or read alone.

Compressed steps are an array of objects, each the `bytes` of one LZ4 block. A step that LZ4 cannot
shrink is kept as it is, and is known by having its full size.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Literal, NamedTuple, TypeAlias

import cramjam
import lz4.block
import numpy as np

from millpond_core.data.arrays import DTYPES, Array, as_bytes
from millpond_core.data.spec import Field, Spec
from millpond_core.data.tree import KeyPath, dotted
from millpond_core.system.scheduling import cores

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

# These are from LZ4's frame format. After its magic number, the header declares independent blocks
# (60) of up to 4 MiB (70), and ends with a checksum of those two bytes (73).
_FRAME_HEADER = bytes.fromhex("04224d18 60 70 73")
_FRAME_END = bytes(4)
_NOT_COMPRESSED = 1 << 31
# All the frames that are being expanded hold at most this together.
# It must not exceed the 4 MiB that the header declares for a block.
_BYTES_AT_ONCE = 4 << 20
_FRAMED_RATIO = 0.5  # Making a frame copies its blocks, which pays only if they shrank to this.
_MOST_THREADS = 4


class Packed(NamedTuple):
    """A compressed column, with what each of its blocks holds."""

    blocks: Array
    field: Field

    def unpacked(self) -> Array:
        """Returns the steps as a plain array.

        Raises ValueError if a block is not LZ4, or the total size is wrong.
        The size of each block is checked earlier, by `check_block`, when its chunk arrives.
        """
        blocks = self.blocks.ravel().tolist()
        steps = np.empty((len(blocks), self.field.nbytes), np.uint8)
        threads = min(cores(), _MOST_THREADS)
        at_once = max(_BYTES_AT_ONCE // threads // self.field.nbytes, 1)
        groups = [
            _Group(blocks[start : start + at_once], steps[start : start + at_once])
            for start in range(0, len(blocks), at_once)
        ]
        _expand_groups(groups, threads)
        return steps.view(DTYPES[self.field.dtype]).reshape(*self.blocks.shape, *self.field.shape)


def is_packed(array: Array) -> bool:
    """Says whether the array holds compressed blocks."""
    return isinstance(array, np.ndarray) and array.dtype.hasobject


def pack(steps: Array, field: Field) -> Array:
    """Compresses steps of shape [..., *field.shape] into blocks of shape [...]."""
    data, size = as_bytes(steps).data, field.nbytes
    blocks = [_block(data[start : start + size]) for start in range(0, len(data), size)]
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


class _Group:
    """Some blocks, and the rows of bytes that they expand into.

    Attributes:
        suits_a_frame: Whether it pays to copy the blocks into one LZ4 frame. It does if they shrank
            well and are several. A single block needs no frame, and may be too large for one.
    """

    def __init__(self, blocks: list[bytes], steps: Array) -> None:
        self._blocks = blocks
        self._steps = steps
        self.suits_a_frame = len(blocks) > 1 and sum(map(len, blocks)) <= _FRAMED_RATIO * steps.size
        self.is_expanded = False

    def try_as_frame(self) -> None:
        """Makes one call to the library, since a call for each block would wait for the GIL."""
        frame = _as_frame(self._blocks, self._steps.shape[1])
        with suppress(cramjam.DecompressionError):
            size = cramjam.lz4.decompress_into(frame, self._steps.ravel().data)
            self.is_expanded = size == self._steps.size

    def expand_one_by_one(self) -> None:
        for block, step in zip(self._blocks, self._steps, strict=True):
            _expand(block, step.data)


def _expand_groups(groups: list[_Group], threads: int) -> None:
    """Expands the groups that suit a frame side by side, and then the others.

    A group whose frame failed is among those others, so that the error names the fault.
    """
    framed = [group for group in groups if group.suits_a_frame]
    untaken = iter(framed)  # The threads share this as their queue.

    def work() -> None:
        for group in untaken:
            group.try_as_frame()

    # Each call starts its own helpers, since threads that were kept would not survive a fork.
    helpers = []
    with suppress(RuntimeError):  # If no more threads may start, this one does their work.
        for _ in range(min(len(framed), threads) - 1):
            helper = threading.Thread(target=work, name="millpond-expand")
            helper.start()
            helpers.append(helper)
    work()
    for helper in helpers:
        helper.join()
    for group in groups:
        if not group.is_expanded:
            group.expand_one_by_one()


def _as_frame(blocks: list[bytes], step_bytes: int) -> bytes:
    """Returns an LZ4 frame, in which each block comes after its length."""
    lengths = np.fromiter(map(len, blocks), "<u4", len(blocks))
    lengths[lengths == step_bytes] |= _NOT_COMPRESSED
    prefixes = lengths.view("V4").tolist()  # Each is the four bytes of one length.
    body = chain.from_iterable(zip(prefixes, blocks, strict=True))
    return b"".join([_FRAME_HEADER, *body, _FRAME_END])


def _expand(block: bytes, step: memoryview) -> None:
    """Expands a block into `step`.

    Unlike lz4, cramjam writes in place. It also accepts a block that starts with its size, so
    `check_block` checks a writer's blocks with lz4.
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


def _block(step: memoryview) -> bytes:
    block: bytes = lz4.block.compress(step, store_size=False)
    return block if len(block) < len(step) else step.tobytes()
