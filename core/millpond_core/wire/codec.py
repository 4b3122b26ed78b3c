"""Turns chunks and batches into an envelope and a payload, and back.

The envelope is a protobuf message that describes each array. The payload is the arrays' bytes in
one buffer, each at a multiple of 64. replay.proto gives the format. Decoding trusts nothing.

A stream repeats a few envelopes, so they are cached in both directions. Never change one.
"""

import itertools
import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np

from millpond_core.data.arrays import ALIGNMENT, DTYPE_NAMES, DTYPES, Array, aligned, as_bytes
from millpond_core.data.batch import FlatBatch
from millpond_core.data.chunk import Chunk, Sparse
from millpond_core.data.compression import (
    LARGEST,
    SMALLEST,
    Choice,
    Packed,
    as_objects,
    check_block,
    choose,
    is_packed,
)
from millpond_core.data.field_update import FieldUpdate
from millpond_core.data.spec import Field, Spec, refuse
from millpond_core.data.tree import KeyPath, dotted, nest
from millpond_core.proto import replay_pb2 as pb
from millpond_core.system.limits import Limits

_MAX_DEPTH = 32  # This bounds both the axes of a shape and the keys of a key path.
_MAX_LZ4_EXPANSION = 256
_CACHED_ENVELOPES = 256
_LARGEST_CACHED_ENVELOPE = 1 << 14
_DEFAULT_LIMITS = Limits()
_PRIORITY = ("priority",)
_DENSE = pb.Field.ENCODING_DENSE
_NEXT = pb.Field.ENCODING_NEXT


class Payload:
    """Arrays that are laid out for one buffer, and not yet copied into it.

    Whoever sends the payload copies its parts. The arrays must not change until then.
    """

    def __init__(self) -> None:
        self.size = 0
        self.parts: list[bytes | memoryview] = []  # End to end, these are its bytes.

    def __len__(self) -> int:
        return self.size

    def add(self, array: Array) -> int:
        """Appends an array, and returns its offset. Blocks go as their sizes, then their bytes."""
        if is_packed(array):
            blocks = array.ravel().tolist()
            offset = self.add(np.fromiter(map(len, blocks), np.uint32, len(blocks)))
            self.add(np.frombuffer(b"".join(blocks), np.uint8))
            return offset
        if padding := -self.size % ALIGNMENT:
            self.parts.append(bytes(padding))
        offset = self.size + padding
        self.parts.append(as_bytes(array).data)
        self.size = offset + array.nbytes
        return offset

    def copy(self) -> bytes:
        """Returns the payload in a new buffer."""
        return b"".join(self.parts)


def encode_chunk(chunk: Chunk, compress: Choice = "auto") -> tuple[pb.Envelope, Payload]:
    """Encodes a chunk, with the fields that `compress` chooses compressed."""
    chunk = chunk.packed_as(choose(chunk.spec, compress, chunk.probe))
    spec, payload = chunk.spec, Payload()
    columns = {
        path: Packed(column, spec.fields[path]) if is_packed(column) else column
        for path, column in chunk.columns.items()
    }
    fields = list(_add_all(columns, payload))
    for path, (steps, values) in chunk.sparse.items():
        fields.append(
            _Descriptor(
                path,
                spec.fields[path].dtype,
                shape=(chunk.length, chunk.lanes, *spec.fields[path].shape),
                offset=payload.add(steps),
                encoding=_NEXT,
                listed=len(steps),
                blocks=len(steps) if is_packed(values) else 0,
            )
        )
        payload.add(values)
    state = _add_all(chunk.state, payload)
    info = () if chunk.priority is None else _add_all({_PRIORITY: chunk.priority}, payload)
    return _envelope(_Layout(tuple(fields), state, info)), payload


def most_payload_bytes(spec: Spec, lanes: int) -> tuple[int, int]:
    """Returns the most bytes that a chunk's payload can have: a fixed part, and a part per step."""
    # A field is up to three arrays: its listed steps, the sizes of its blocks, and its values.
    fields = len(spec.fields) + 1  # The one more has room for both "skip" and the priorities.
    once = ALIGNMENT * (3 * fields + len(spec.state))
    once += lanes * sum(each.nbytes for each in spec.state.values())
    # Beside its value, a step of a field may have 8 bytes in the list and 4 for its block's size.
    return once, lanes * (spec.step_bytes + (8 + 4) * fields)


def decode_chunk(
    envelope: pb.Envelope, payload: Array, version: int | None, limits: Limits = _DEFAULT_LIMITS
) -> Chunk:
    """Returns a chunk whose arrays are views of `payload`, or raises `ChunkError`."""
    # One of those described may be "skip", which does not count as a field.
    limits.check("max_fields", len(envelope.fields) + len(envelope.state) - 1, "chunk", refuse)
    layout, decoded_bytes = _layout(envelope)
    limits.check("max_decoded_bytes", decoded_bytes, "chunk", refuse)
    columns, sparse, packed = {}, {}, {}
    for field in layout.fields:
        if field.encoding == _NEXT:
            sparse[field.path] = field.read_sparse(payload)
        elif field.blocks and field.encoding == _DENSE:
            columns[field.path] = field.read_steps(payload, field.offset, field.shape[:2])
        else:
            columns[field.path] = field.read_array(payload)
        if field.blocks:
            packed[field.path] = Field(field.dtype, field.shape[2:])
    priority = next((each for each in layout.info if each.path == _PRIORITY), None)
    if priority and priority.blocks:
        priority.refuse("cannot be compressed")
    state = _read_all(layout.state, payload)
    chunk = Chunk(
        columns, sparse, state, version, packed, priority.read_array(payload) if priority else None
    )
    chunk.check_limits(limits)
    return chunk


def encode_batch(batch: FlatBatch) -> tuple[pb.Envelope, Payload]:
    """Encodes a batch whose columns are all on the host."""
    payload = Payload()
    layout = _Layout(
        fields=_add_all(batch.columns, payload),
        state=_add_all(batch.state, payload),
        info=_add_all(batch.info, payload),
        sources=batch.sources,
    )
    return _envelope(layout), payload


def decode_batch(envelope: pb.Envelope, payload: Array) -> FlatBatch:
    """Returns a batch of plain arrays. Those that were not compressed are views of `payload`."""
    layout, _ = _layout(envelope)
    return FlatBatch(
        columns=_read_all(layout.fields, payload),
        state=_read_all(layout.state, payload),
        info=_read_all(layout.info, payload),
        sources=layout.sources,
    )


def encode_update(update: FieldUpdate) -> tuple[pb.Envelope, Payload]:
    """Encodes new values for stored windows."""
    return encode_batch(FlatBatch(update.columns, {}, {("key",): update.keys}))


def decode_update(envelope: pb.Envelope, payload: Array) -> FieldUpdate:
    """Undoes `encode_update`, or raises `MillpondError`."""
    if any(each.blocks for each in (*envelope.fields, *envelope.state, *envelope.info)):
        refuse("the fields of an update cannot be compressed")
    batch = decode_batch(envelope, payload)
    return FieldUpdate.of(batch.info.get(("key",)), nest(batch.columns))


def encode_arrays(arrays: Mapping[KeyPath, Array | Packed]) -> tuple[bytes, Payload]:
    """Returns a serialised envelope and its payload, to be stored in a file."""
    payload = Payload()
    fields = [each._asdict() for each in _add_all(arrays, payload)]
    return pb.Envelope(fields=fields).SerializeToString(), payload


def decode_arrays(envelope: bytes, payload: Array) -> dict[KeyPath, Array]:
    """Undoes `encode_arrays`, and expands what was compressed."""
    return _read_all(map(_Descriptor.of, pb.Envelope.FromString(envelope).fields), payload)


def encode_spec(spec: Spec) -> pb.Envelope:
    """Describes the fields and state of one step, as an envelope that has no payload."""
    fields, state = (
        [pb.Field(path=path, dtype=each.dtype, shape=each.shape) for path, each in group.items()]
        for group in (spec.fields, spec.state)
    )
    return pb.Envelope(fields=fields, state=state)


def decode_spec(envelope: pb.Envelope) -> Spec:
    """Undoes `encode_spec`."""
    fields, state = (
        {tuple(each.path): Field(each.dtype, each.shape) for each in group}
        for group in (envelope.fields, envelope.state)
    )
    return Spec(fields, state)


class _Descriptor(NamedTuple):
    """The protobuf message `Field`, in a form that is quick to read and can be a cache's key."""

    path: KeyPath
    dtype: str
    shape: tuple[int, ...]
    offset: int
    encoding: Any = _DENSE
    listed: int = 0
    blocks: int = 0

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
        )
        if self.dtype not in DTYPES:
            self.refuse(f'has the unknown dtype "{self.dtype}"')
        sizes = [size for size in (*self.shape, self.listed) if size]
        if len(self.shape) > _MAX_DEPTH or math.prod(sizes) >= 2**62:
            self.refuse("has too large a shape")
        if self.offset % ALIGNMENT:
            self.refuse(f"starts at byte {self.offset}, which is not a multiple of {ALIGNMENT}")
        return self

    def refuse(self, fault: str) -> NoReturn:
        refuse(f'field "{dotted(self.path)}" {fault}')

    def read_array(self, payload: Array) -> Array:
        """Reads a dense field as a plain array, and expands it if it is compressed."""
        if self.encoding != _DENSE:
            self.refuse(f"cannot have encoding {self.encoding}")
        if not self.blocks:
            return self._view(payload, self.offset, self.dtype, self.shape)
        block = Field(self.dtype, [math.prod(self.shape) // self.blocks])
        try:
            blocks = self._blocks(payload, self.offset, block.nbytes)
            return Packed(blocks, block).unpacked().reshape(self.shape)
        except ValueError as error:
            self.refuse(f"is not sound LZ4 ({error})")

    def read_sparse(self, payload: Array) -> Sparse:
        """Reads a chunk's next_X: the numbers of the steps that it lists, and their values."""
        if self.listed > math.prod(self.shape[:2]):
            self.refuse("lists more steps than it has")
        steps = self._view(payload, self.offset, "int64", (self.listed,))
        values_offset = aligned(self.offset + steps.nbytes)
        return Sparse(steps, self.read_steps(payload, values_offset, steps.shape))

    def read_steps(self, payload: Array, offset: int, leading: tuple[int, ...]) -> Array:
        """Reads steps of a chunk as [*leading, ...]. Blocks are checked, and stay compressed."""
        if not self.blocks:
            return self._view(payload, offset, self.dtype, (*leading, *self.shape[2:]))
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


class _Layout(NamedTuple):
    """An envelope, in a form that can be a cache's key."""

    fields: tuple[_Descriptor, ...]
    state: tuple[_Descriptor, ...] = ()
    info: tuple[_Descriptor, ...] = ()
    sources: tuple[str, ...] = ()


def _add_all(
    columns: Mapping[KeyPath, Array | Packed], payload: Payload
) -> tuple[_Descriptor, ...]:
    """Adds dense columns to a payload, and returns their descriptors."""
    added = []
    for path, column in columns.items():
        if isinstance(column, Packed):
            blocks, field = column
            shape = (*blocks.shape, *field.shape)
            offset = payload.add(blocks)
            added.append(_Descriptor(path, field.dtype, shape, offset, blocks=blocks.size))
        else:
            offset = payload.add(column)
            added.append(_Descriptor(path, DTYPE_NAMES[column.dtype], column.shape, offset))
    return tuple(added)


def _read_all(descriptors: Iterable[_Descriptor], payload: Array) -> dict[KeyPath, Array]:
    return {each.path: each.read_array(payload) for each in descriptors}


@lru_cache(_CACHED_ENVELOPES)
def _envelope(layout: _Layout) -> pb.Envelope:
    fields, state, info = (
        [each._asdict() for each in group] for group in (layout.fields, layout.state, layout.info)
    )
    return pb.Envelope(fields=fields, state=state, info=info, sources=layout.sources)


def _layout(envelope: pb.Envelope) -> tuple[_Layout, int]:
    """Checks an envelope. Returns its layout, and the bytes of its fields and state decoded."""
    serialized = envelope.SerializeToString()
    if len(serialized) <= _LARGEST_CACHED_ENVELOPE:
        return _cached_layout(serialized)
    return _parse_layout(serialized)


def _parse_layout(serialized: bytes) -> tuple[_Layout, int]:
    envelope = pb.Envelope.FromString(serialized)
    fields, state, info = (
        tuple(map(_Descriptor.of, group))
        for group in (envelope.fields, envelope.state, envelope.info)
    )
    _check_key_paths([each.path for each in fields], allow_empty=False)
    _check_key_paths([each.path for each in state], allow_empty=True)
    size = sum(math.prod(each.shape) * DTYPES[each.dtype].itemsize for each in (*fields, *state))
    return _Layout(fields, state, info, tuple(envelope.sources)), size


_cached_layout = lru_cache(_CACHED_ENVELOPES)(_parse_layout)


def _check_key_paths(paths: list[KeyPath], allow_empty: bool) -> None:
    """Refuses key paths that could not be nested into one tree."""
    ordered = sorted(paths)
    for path, following in itertools.zip_longest(ordered, ordered[1:]):
        if len(path) > _MAX_DEPTH or not (path or allow_empty):
            refuse(f'field "{dotted(path)}" needs a path of 1 to {_MAX_DEPTH} names')
        if following is not None and following[: len(path)] == path:
            refuse(f'field "{dotted(path)}" clashes with field "{dotted(following)}"')
