"""Turns chunks and batches into an envelope and a payload, and back.

The envelope is a protobuf message that describes each array. The payload is the arrays' bytes in
one buffer, each at a multiple of 64. replay.proto gives the format. Decoding trusts nothing.

Tensors on a GPU are laid out likewise, in a second buffer that stays there.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from millpond_core.data.arrays import ALIGNMENT, DTYPE_NAMES, Array, aligned, as_bytes
from millpond_core.data.batch import FlatBatch
from millpond_core.data.chunk import Chunk
from millpond_core.data.compression import (
    Choice,
    Packed,
    choose,
    is_packed,
)
from millpond_core.data.field_update import FieldUpdate
from millpond_core.data.placed import Placed, dtype_name, is_on_gpu
from millpond_core.data.spec import Field, Spec, refuse
from millpond_core.data.tree import KeyPath, nest
from millpond_core.proto import replay_pb2 as pb
from millpond_core.system.limits import Limits
from millpond_core.wire.envelopes import (
    NEXT,
    PRIORITY,
    ArrayGroup,
    Described,
    Descriptor,
    as_messages,
    envelope_of,
    reader_for,
)

_DEFAULT_LIMITS = Limits()


class Payload:
    """Arrays that are laid out for one buffer, and not yet copied into it.

    Whoever sends the payload copies its parts. The arrays must not change until then.
    """

    def __init__(self) -> None:
        self.size = 0
        self.parts: list[bytes | memoryview] = []  # End to end, these are its bytes.
        self.card_size = 0
        self.on_card: list[tuple[int, Placed]] = []  # These are tensors, each with its offset.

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

    def add_on_card(self, tensor: Placed) -> int:
        """Appends a tensor to the part that stays on its GPU, and returns its offset there."""
        offset = self.card_size
        self.on_card.append((offset, tensor))
        self.card_size += aligned(max(tensor.nbytes, 1))
        return offset

    def copy(self) -> bytes:
        """Returns the payload in a new buffer."""
        return b"".join(self.parts)


def encode_chunk(chunk: Chunk, compress: Choice = "auto") -> tuple[pb.Envelope, Payload]:
    """Encodes a chunk, on the host, with the fields that `compress` chooses compressed."""
    chunk = chunk.on_host()
    return encode_in_place(chunk.packed_as(choose(chunk.spec, compress, chunk.probe)))


def encode_in_place(chunk: Chunk) -> tuple[pb.Envelope, Payload]:
    """Encodes a chunk as it is. Its tensors stay on their GPU."""
    spec, payload = chunk.spec, Payload()
    packed = {path: Packed(chunk.columns[path], spec.fields[path]) for path in chunk.packed}
    fields = list(_add_all({**chunk.columns, **packed}, payload))
    for path, (steps, values) in chunk.sparse.items():
        card_offset = payload.add_on_card(values) if is_on_gpu(values) else None
        fields.append(
            Descriptor(
                path,
                spec.fields[path].dtype,
                shape=(chunk.length, chunk.lanes, *spec.fields[path].shape),
                offset=payload.add(steps),
                encoding=NEXT,
                listed=len(steps),
                blocks=len(steps) if is_packed(values) else 0,
                card_offset=card_offset,
            )
        )
        if card_offset is None:
            payload.add(values)
    state = _add_all(chunk.state, payload)
    info = () if chunk.priority is None else _add_all({PRIORITY: chunk.priority}, payload)
    return envelope_of(tuple(fields), state, info), payload


def most_payload_bytes(spec: Spec, lanes: int) -> tuple[int, int]:
    """Returns the most bytes that a chunk's payload can have: a fixed part, and a part per step."""
    # A field is up to three arrays: its listed steps, the sizes of its blocks, and its values.
    fields = len(spec.fields) + 1  # The one more has room for both "skip" and the priorities.
    once = ALIGNMENT * (3 * fields + len(spec.state))
    once += lanes * sum(each.nbytes for each in spec.state.values())
    # Beside its value, a step of a field may have 8 bytes in the list and 4 for its block's size.
    return once, lanes * (spec.step_bytes + (8 + 4) * fields)


def decode_chunk(
    envelope: pb.Envelope,
    payload: Array,
    version: int | None,
    limits: Limits = _DEFAULT_LIMITS,
    on_card: Placed = (),
) -> Chunk:
    """Returns a chunk of views of `payload` and its part `on_card`, or raises `ChunkError`."""
    # One of those described may be "skip", which does not count as a field.
    limits.check("max_fields", len(envelope.fields) + len(envelope.state) - 1, "chunk", refuse)
    reader = reader_for(envelope)
    limits.check("max_decoded_bytes", reader.decoded_bytes, "chunk", refuse)
    columns = reader.fields.read(payload, on_card, Descriptor.read_column)
    sparse = {path: columns.pop(path) for path in reader.sparse}
    priority = None
    if reader.priority:
        if reader.priority.blocks:
            reader.priority.refuse("cannot be compressed")
        priority = reader.priority.read_array(payload)
    state = reader.state.read(payload, on_card)
    chunk = Chunk(columns, sparse, state, version, reader.packed, priority)
    chunk.check_limits(limits)
    return chunk


def encode_batch(batch: FlatBatch) -> tuple[pb.Envelope, Payload]:
    """Encodes a batch. Its tensors stay on their GPU."""
    payload = Payload()
    fields = _add_all(batch.columns, payload)
    state = _add_all(batch.state, payload)
    info = _add_all(batch.info, payload)
    return envelope_of(fields, state, info, batch.sources), payload


def decode_batch(envelope: pb.Envelope, payload: Array, on_card: Placed = ()) -> FlatBatch:
    """Returns a batch of views of `payload` and its part `on_card`, and of what it has expanded."""
    reader = reader_for(envelope)
    return FlatBatch(
        columns=reader.fields.read(payload, on_card),
        state=reader.state.read(payload, on_card),
        info=reader.info.read(payload, on_card),
        sources=reader.sources,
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
    fields = as_messages(_add_all(arrays, payload))
    return pb.Envelope(fields=fields).SerializeToString(), payload


def decode_arrays(envelope: bytes, payload: Array) -> dict[KeyPath, Array]:
    """Undoes `encode_arrays`, and expands what was compressed."""
    return ArrayGroup(pb.Envelope.FromString(envelope).fields).read(payload)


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


def _add_all(columns: Mapping[KeyPath, Placed | Packed], payload: Payload) -> Described:
    """Adds dense columns to a payload, and describes them."""
    added: list[tuple[Any, ...]] = []
    for path, column in columns.items():
        if isinstance(column, Packed):
            blocks, field = column
            shape = (*blocks.shape, *field.shape)
            offset = payload.add(blocks)
            added.append(Descriptor(path, field.dtype, shape, offset, blocks=blocks.size))
        elif isinstance(column, np.ndarray):
            added.append((path, DTYPE_NAMES[column.dtype], column.shape, payload.add(column)))
        else:
            layout = path, dtype_name(column), tuple(column.shape)
            added.append(Descriptor(*layout, offset=0, card_offset=payload.add_on_card(column)))
    return tuple(added)
