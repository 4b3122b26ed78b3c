"""A snapshot's bytes.

The file is a header, and then frames up to one of the kind "end". The header is the magic bytes and
a uint32 version. A frame is three uint64 sizes, and then that many bytes of JSON, of an `Envelope`
and of its payload. After the header and after each frame comes the CRC-32 of all that went before,
those sums aside. Numbers are little-endian.
"""

import json
import struct
import zlib
from collections.abc import Generator, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from millpond_core.errors import ConfigError, MillpondError
from millpond_core.migrations import SNAPSHOT_VERSION, migrate_snapshot
from millpond_core.wire import codec
from millpond_replay.tables.frames import Frame

_MAGIC = b"Millpond replay\n"
_WORD = struct.Struct("<I")
_SIZES = struct.Struct("<3Q")
_END = Frame("end", {}, {})


class DamagedError(MillpondError):
    """A file is not as it was written."""


class _Encoded(NamedTuple):
    text: bytes
    envelope: bytes
    payload: bytes | bytearray


def write_frames(file: BinaryIO, frames: Iterable[Frame]) -> None:
    """Writes a whole snapshot, one frame at a time."""
    checksum = 0

    def write_with_checksum(*parts: bytes | bytearray) -> None:
        nonlocal checksum
        for part in parts:
            file.write(part)
            checksum = zlib.crc32(part, checksum)
        file.write(_WORD.pack(checksum))

    write_with_checksum(_MAGIC, _WORD.pack(SNAPSHOT_VERSION))
    for encoded in map(_encode, chain(frames, [_END])):
        write_with_checksum(_SIZES.pack(*map(len, encoded)), *encoded)


def verify(path: Path) -> None:
    """Reads a whole file. Raises `DamagedError`, or for a newer format `ConfigError`."""
    for _ in _read_checked(path):
        pass


def read_frames(path: Path) -> Generator[Frame, None, None]:
    """Yields a file's frames in today's form. It raises as `verify` does, on reaching a fault."""
    checked = _read_checked(path)
    version, first = next(checked)
    decoded = map(_decode, chain([first], (encoded for _, encoded in checked)))
    stored = (each for each in decoded if each["kind"] != _END.kind)
    for frame in migrate_snapshot(stored, version):
        yield Frame(**frame)


def _decode(encoded: _Encoded) -> dict[str, Any]:
    arrays = codec.decode_arrays(encoded.envelope, np.frombuffer(encoded.payload, np.uint8))
    return {**json.loads(encoded.text), "arrays": arrays}


def _encode(frame: Frame) -> _Encoded:
    text = json.dumps({"kind": frame.kind, "table": frame.table, "notes": frame.notes})
    envelope, payload = codec.encode_arrays(frame.arrays)
    return _Encoded(text.encode(), envelope, payload.copy())


def _read_checked(path: Path) -> Iterator[tuple[int, _Encoded]]:
    """Yields each frame, after the version of the file's format."""
    size = path.stat().st_size
    checksum = 0
    with path.open("rb") as file:

        def read(count: int) -> bytearray:
            nonlocal checksum
            if count > size - file.tell():
                raise DamagedError("it is cut short")
            part = bytearray(count)
            file.readinto(part)
            checksum = zlib.crc32(part, checksum)
            return part

        def check_checksum() -> None:
            if file.read(_WORD.size) != _WORD.pack(checksum):
                raise DamagedError(f"its checksum is wrong at byte {file.tell():,}")

        magic = read(len(_MAGIC))
        (version,) = _WORD.unpack(read(_WORD.size))
        if magic != _MAGIC:
            raise DamagedError("it does not begin as a snapshot does")
        check_checksum()
        if not 1 <= version <= SNAPSHOT_VERSION:
            raise ConfigError(f"{path} has snapshot format {version}, which needs a newer Millpond")
        text = bytearray()
        while file.tell() < size:
            text, envelope, payload = map(read, _SIZES.unpack(read(_SIZES.size)))
            check_checksum()
            yield version, _Encoded(bytes(text), bytes(envelope), payload)
        if text != _encode(_END).text:
            raise DamagedError("it is cut short")
