"""Arrays in and out of one aligned buffer. Reading trusts nothing."""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np

from millpond_core.arrays import ALIGNMENT, DTYPE_NAMES, DTYPES, Array, aligned, as_bytes
from millpond_core.compression import LARGEST, SMALLEST, Packed, as_objects, check_block, is_packed
from millpond_core.proto import replay_pb2 as pb
from millpond_core.spec import Field, refuse
from millpond_core.tree import Path, dotted

MAX_DEPTH = 32  # of a shape, and of nesting
_MOST_EXPANSION = 256  # that LZ4 is capable of


class Described(NamedTuple):
    """The message `Field`, in a form that is quick to read and can be a key."""

    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    encoding: Any = pb.Field.ENCODING_DENSE
    listed: int = 0
    blocks: int = 0

    @classmethod
    def read(cls, field: pb.Field) -> Self:
        numbers = field.offset, field.encoding, field.listed, field.blocks
        self = cls(tuple(field.path), field.dtype, tuple(field.shape), *numbers)
        if self.dtype not in DTYPES:
            self.refuse(f'has the unknown dtype "{self.dtype}"')
        if (
            len(self.shape) > MAX_DEPTH
            or math.prod(filter(None, (*self.shape, self.listed))) >= 2**62
        ):
            self.refuse("has too large a shape")
        if self.offset % ALIGNMENT:
            self.refuse(f"starts at byte {self.offset}, which is not a multiple of {ALIGNMENT}")
        return self

    def refuse(self, fault: str) -> NoReturn:
        refuse(f'field "{dotted(self.path)}" {fault}')

    def view(self, payload: Array, offset: int, dtype: str, shape: tuple[int, ...]) -> Array:
        if (end := offset + math.prod(shape) * DTYPES[dtype].itemsize) > len(payload):
            self.refuse(f"ends at byte {end} of a payload of {len(payload)}")
        try:
            return np.ndarray(shape, DTYPES[dtype], payload, offset)
        except ValueError:
            self.refuse("has too large a shape")

    def split(self, payload: Array, offset: int, size: int) -> Array:
        """Its blocks, which should each hold `size` bytes."""
        if not SMALLEST <= size <= LARGEST:
            self.refuse(f"cannot be compressed in blocks of {size} bytes")
        sizes = self.view(payload, offset, "uint32", (self.blocks,))
        if sizes.max() > size or sizes.min() < size / _MOST_EXPANSION:
            self.refuse(f"has a block that cannot hold {size} bytes")
        bounds = [0, *sizes.cumsum().tolist()]
        data = self.view(payload, aligned(offset + sizes.nbytes), "uint8", (bounds[-1],)).tobytes()
        return as_objects([data[start:end] for start, end in itertools.pairwise(bounds)])

    def steps(self, payload: Array, offset: int, lead: tuple[int, ...]) -> Array:
        """Steps of a chunk, [*lead, ...]. Blocks stay compressed, once they have proved sound."""
        if not self.blocks:
            return self.view(payload, offset, self.dtype, (*lead, *self.shape[2:]))
        if self.blocks != math.prod(lead):
            self.refuse("must have a block for each step")
        blocks = self.split(payload, offset, size := Field(self.dtype, self.shape[2:]).nbytes)
        try:
            for block in blocks:
                check_block(block, size)
        except ValueError as error:
            self.refuse(f"is not sound LZ4 ({error})")
        return blocks.reshape(lead)

    def array(self, payload: Array) -> Array:
        if self.encoding != pb.Field.ENCODING_DENSE:
            self.refuse(f"cannot have encoding {self.encoding}")
        if not self.blocks:
            return self.view(payload, self.offset, self.dtype, self.shape)
        block = Field(self.dtype, [math.prod(self.shape) // self.blocks])
        try:
            blocks = self.split(payload, self.offset, block.nbytes)
            return Packed(blocks, block).unpacked().reshape(self.shape)
        except ValueError as error:
            self.refuse(f"is not sound LZ4 ({error})")


class Packer:
    def __init__(self) -> None:
        self._parts: list[Any] = []
        self._size = 0

    def add(self, array: Array) -> int:
        """Returns its offset."""
        if is_packed(array):
            blocks = array.ravel().tolist()
            offset = self.add(np.fromiter(map(len, blocks), np.uint32, len(blocks)))
            self.add(np.frombuffer(b"".join(blocks), np.uint8))
            return offset
        offset = aligned(self._size)
        self._parts += [bytes(offset - self._size), as_bytes(array)]
        self._size = offset + array.nbytes
        return offset

    def describe(self, columns: Mapping[Path, Array | Packed]) -> tuple[Described, ...]:
        return tuple(self._describe(path, column) for path, column in columns.items())

    def payload(self) -> bytes:
        return b"".join(self._parts)

    def _describe(self, path: Path, column: Array | Packed) -> Described:
        if isinstance(column, Packed):
            blocks, field = column
            shape = (*blocks.shape, *field.shape)
            return Described(path, field.dtype, shape, self.add(blocks), blocks=blocks.size)
        return Described(path, DTYPE_NAMES[column.dtype], column.shape, self.add(column))
