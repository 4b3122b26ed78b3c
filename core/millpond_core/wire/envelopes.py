"""Makes envelopes, and reads a payload's arrays as its envelope describes them.

A stream repeats a few envelopes, so they are cached in both directions. Never change one.
"""

import itertools
import math
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn, Self, TypeAlias

import numpy as np

from millpond_core.data.arrays import ALIGNMENT, DTYPES, Array, aligned
from millpond_core.data.chunk import Sparse
from millpond_core.data.compression import (
    LARGEST,
    SMALLEST,
    Packed,
    as_objects,
    check_block,
)
from millpond_core.data.placed import Placed, viewed
from millpond_core.data.spec import Field, refuse
from millpond_core.data.tree import KeyPath, dotted
from millpond_core.proto import replay_pb2 as pb

_MAX_DEPTH = 32  # This bounds both the axes of a shape and the keys of a key path.
_MAX_LZ4_EXPANSION = 256
_CACHED_ENVELOPES = 256
_LARGEST_CACHED_ENVELOPE = 1 << 14
PRIORITY = ("priority",)
_DENSE = pb.Field.ENCODING_DENSE
NEXT = pb.Field.ENCODING_NEXT

Described: TypeAlias = tuple[tuple[Any, ...], ...]
"""The arguments of a `Descriptor` for each array. Bare tuples are far quicker to make."""


class Descriptor(NamedTuple):
    """The protobuf message `Field`, in a form that is quick to read and can be a cache's key."""

    path: KeyPath
    dtype: str
    shape: tuple[int, ...]
    offset: int
    encoding: Any = _DENSE
    listed: int = 0
    blocks: int = 0
    card_offset: int | None = None

    @classmethod
    def of(cls, field: pb.Field) -> Self:
        self = cls(
            tuple(field.path),
            field.dtype,
            tuple(field.shape),
            offset=field.offset,
            encoding=field.encoding,
            listed=field.listed,
            blocks=field.blocks,
            card_offset=field.card_offset if field.HasField("card_offset") else None,
        )
        if self.dtype not in DTYPES:
            self.refuse(f'has the unknown dtype "{self.dtype}"')
        sizes = [size for size in (*self.shape, self.listed) if size]
        if len(self.shape) > _MAX_DEPTH or math.prod(sizes) >= 2**62:
            self.refuse("has too large a shape")
        for offset in (self.offset, self.card_offset or 0):
            if offset % ALIGNMENT:
                self.refuse(f"starts at byte {offset}, which is not a multiple of {ALIGNMENT}")
        if self.blocks and self.card_offset is not None:
            self.refuse("is on a GPU, so it cannot be compressed")
        return self

    @property
    def decoded_bytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    def refuse(self, fault: str) -> NoReturn:
        refuse(f'field "{dotted(self.path)}" {fault}')

    def read_array(self, payload: Array, on_card: Placed = ()) -> Placed:
        """Reads a dense field as a plain array, and expands it if it is compressed.

        `on_card` is the part of the payload that is on a GPU. A field in that becomes a tensor.
        """
        if self.encoding != _DENSE:
            self.refuse(f"cannot have encoding {self.encoding}")
        if not self.blocks:
            return self._values(payload, on_card, self.offset, self.shape)
        block = Field(self.dtype, [math.prod(self.shape) // self.blocks])
        try:
            blocks = self._blocks(payload, self.offset, block.nbytes)
            return Packed(blocks, block).unpacked().reshape(self.shape)
        except ValueError as error:
            self.refuse(f"is not sound LZ4 ({error})")

    def read_column(self, payload: Array, on_card: Placed = ()) -> Placed | Sparse:
        """Reads a chunk's field, which stays sparse or compressed if it came so."""
        if self.encoding == NEXT:
            return self.read_sparse(payload, on_card)
        if self.blocks and self.encoding == _DENSE:
            return self.read_steps(payload, on_card, self.offset, self.shape[:2])
        return self.read_array(payload, on_card)

    def read_sparse(self, payload: Array, on_card: Placed) -> Sparse:
        """Reads a chunk's next_X: the numbers of the steps that it lists, and their values."""
        if self.listed > math.prod(self.shape[:2]):
            self.refuse("lists more steps than it has")
        steps = self._view(payload, self.offset, "int64", (self.listed,))
        values_offset = aligned(self.offset + steps.nbytes)
        return Sparse(steps, self.read_steps(payload, on_card, values_offset, steps.shape))

    def read_steps(
        self, payload: Array, on_card: Placed, offset: int, leading: tuple[int, ...]
    ) -> Placed:
        """Reads steps of a chunk as [*leading, ...]. Blocks are checked, and stay compressed."""
        if not self.blocks:
            return self._values(payload, on_card, offset, (*leading, *self.shape[2:]))
        if self.blocks != math.prod(leading):
            self.refuse("must have a block for each step")
        step_bytes = Field(self.dtype, self.shape[2:]).nbytes
        blocks = self._blocks(payload, offset, step_bytes)
        try:
            for block in blocks.tolist():
                check_block(block, step_bytes)
        except ValueError as error:
            self.refuse(f"is not sound LZ4 ({error})")
        return blocks.reshape(leading)

    def _values(
        self, payload: Array, on_card: Placed, offset: int, shape: tuple[int, ...]
    ) -> Placed:
        if self.card_offset is None:
            return self._view(payload, offset, self.dtype, shape)
        end = self.card_offset + math.prod(shape) * DTYPES[self.dtype].itemsize
        if end > len(on_card) or not len(on_card):
            self.refuse(f"ends at byte {end} of the {len(on_card)} that came through a GPU")
        return viewed(on_card[self.card_offset : end], self.dtype, shape)

    def _view(self, payload: Array, offset: int, dtype: str, shape: tuple[int, ...]) -> Array:
        end = offset + math.prod(shape) * DTYPES[dtype].itemsize
        if end > len(payload):
            self.refuse(f"ends at byte {end} of a payload of {len(payload)}")
        try:
            return np.ndarray(shape, DTYPES[dtype], payload, offset)
        except ValueError:
            self.refuse("has too large a shape")

    def _blocks(self, payload: Array, offset: int, block_bytes: int) -> Array:
        """Cuts out the field's blocks, which should each expand to `block_bytes`."""
        if not SMALLEST <= block_bytes <= LARGEST:
            self.refuse(f"cannot be compressed in blocks of {block_bytes} bytes")
        sizes = self._view(payload, offset, "uint32", (self.blocks,))
        if sizes.max() > block_bytes or sizes.min() < block_bytes / _MAX_LZ4_EXPANSION:
            self.refuse(f"has a block that cannot hold {block_bytes} bytes")
        bounds = [0, *sizes.cumsum().tolist()]
        data = self._view(payload, aligned(offset + sizes.nbytes), "uint8", (bounds[-1],)).tobytes()
        return as_objects([data[start:end] for start, end in itertools.pairwise(bounds)])


class ArrayGroup:
    """Reads one group of an envelope's arrays. It checks them once, for any number of payloads.

    Most arrays are plain: dense, on the host, not compressed and not empty. One check of a
    payload's size is enough for all of those.
    """

    def __init__(self, fields: Iterable[pb.Field]) -> None:
        self.descriptors = list(map(Descriptor.of, fields))
        self._plain = []
        self._others = []
        self._end_of_plain = 0
        for each in self.descriptors:
            is_raw = each.encoding == _DENSE and not each.blocks and each.card_offset is None
            if is_raw and each.decoded_bytes:
                self._plain.append((each.path, each.shape, DTYPES[each.dtype], each.offset))
                self._end_of_plain = max(self._end_of_plain, each.offset + each.decoded_bytes)
            else:
                self._others.append(each)
        # `read` fills a copy of this, so that its arrays keep the envelope's order.
        self._in_order = dict.fromkeys(each.path for each in self.descriptors)

    def read(
        self,
        payload: Array,
        on_card: Placed = (),
        read_one: Callable[[Descriptor, Array, Placed], Any] = Descriptor.read_array,
    ) -> dict[KeyPath, Any]:
        """Returns views of the plain arrays, and calls `read_one` for the rest."""
        if len(payload) < self._end_of_plain:  # Reading them one by one names the faulty one.
            return {each.path: read_one(each, payload, on_card) for each in self.descriptors}
        arrays = self._in_order.copy()
        memory = payload.data
        for path, shape, dtype, offset in self._plain:
            arrays[path] = np.ndarray(shape, dtype, memory, offset)
        for each in self._others:
            arrays[each.path] = read_one(each, payload, on_card)
        return arrays


class Reader:
    """A serialised envelope that has been checked, and is ready for any number of payloads.

    Attributes:
        decoded_bytes: The size of its fields and state, once they are dense and expanded.
        sparse: The fields of a chunk that are sparse.
        packed: What one block holds, for each field of a chunk that is compressed.
        priority: The descriptor of a chunk's first priorities, if it has any.
    """

    def __init__(self, serialized: bytes) -> None:
        envelope = pb.Envelope.FromString(serialized)
        self.fields = ArrayGroup(envelope.fields)
        self.state = ArrayGroup(envelope.state)
        self.info = ArrayGroup(envelope.info)
        self.sources = tuple(envelope.sources)
        fields, state = self.fields.descriptors, self.state.descriptors
        _check_key_paths([each.path for each in fields], allow_empty=False)
        _check_key_paths([each.path for each in state], allow_empty=True)
        self.decoded_bytes = sum(each.decoded_bytes for each in (*fields, *state))
        self.sparse = [each.path for each in fields if each.encoding == NEXT]
        self.packed = {f.path: Field(f.dtype, f.shape[2:]) for f in fields if f.blocks}
        self.priority = next((f for f in self.info.descriptors if f.path == PRIORITY), None)


_cached_reader = lru_cache(_CACHED_ENVELOPES)(Reader)


def reader_for(envelope: pb.Envelope) -> Reader:
    serialized = envelope.SerializeToString()
    if len(serialized) <= _LARGEST_CACHED_ENVELOPE:
        return _cached_reader(serialized)
    return Reader(serialized)


@lru_cache(_CACHED_ENVELOPES)
def envelope_of(
    fields: Described, state: Described, info: Described, sources: tuple[str, ...] = ()
) -> pb.Envelope:
    return pb.Envelope(
        fields=as_messages(fields),
        state=as_messages(state),
        info=as_messages(info),
        sources=sources,
    )


def as_messages(described: Described) -> list[pb.Field]:
    return [pb.Field(**Descriptor(*each)._asdict()) for each in described]


def _check_key_paths(paths: list[KeyPath], allow_empty: bool) -> None:
    """Refuses key paths that could not be nested into one tree."""
    ordered = sorted(paths)
    for path, following in itertools.zip_longest(ordered, ordered[1:]):
        if len(path) > _MAX_DEPTH or not (path or allow_empty):
            refuse(f'field "{dotted(path)}" needs a path of 1 to {_MAX_DEPTH} names')
        if following is not None and following[: len(path)] == path:
            refuse(f'field "{dotted(path)}" clashes with field "{dotted(following)}"')
