"""A snapshot's bytes.

The file is a header, and then frames up to one of the kind "end". The header is the magic bytes and
a uint32 version. A frame is three uint64 sizes, and then that many bytes of JSON, of an `Envelope`
and of its payload. After the header and after each frame comes the CRC-32 of all that went before,
those sums aside. Numbers are little-endian.
"""

import json
import struct
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import numpy as np

from millpond_core import codec
from millpond_core.errors import ConfigError, MillpondError
from millpond_replay.snapshots.frames import Frame

FORMAT_VERSION = 1
_MAGIC = b"Millpond replay\n"
_WORD, _SIZES = struct.Struct("<I"), struct.Struct("<3Q")
_END = Frame("end", {}, {})


class DamagedError(MillpondError):
    """A file is not as it was written."""


def write_frames(file: BinaryIO, frames: Iterable[Frame]) -> None:
    header, checksum = (_MAGIC, _WORD.pack(FORMAT_VERSION)), 0
    for parts in chain([header], map(_encoded, chain(frames, [_END]))):
        for part in parts:
            file.write(part)
            checksum = zlib.crc32(part, checksum)
        file.write(_WORD.pack(checksum))


def verify(path: Path) -> None:
    last = b""
    for last, _, _ in _checked(path):  # noqa: B007
        pass
    if last != _encoded(_END)[1]:
        raise DamagedError("it is cut short")


def read_frames(path: Path) -> Iterator[Frame]:
    """Of a file that has passed `verify`."""
    for text, descriptors, payload in _checked(path):
        arrays = codec.decode_arrays(bytes(descriptors), np.frombuffer(payload, np.uint8))
        if (frame := Frame(**json.loads(text), arrays=arrays)).kind != _END.kind:
            yield frame


def _encoded(frame: Frame) -> tuple[bytes, ...]:
    text = json.dumps({"kind": frame.kind, "table": frame.table, "notes": frame.notes})
    parts = text.encode(), *codec.encode_arrays(frame.arrays)
    return _SIZES.pack(*map(len, parts)), *parts


def _checked(path: Path) -> Iterator[tuple[bytes, bytearray, bytearray]]:
    size, checksum = path.stat().st_size, 0
    with path.open("rb") as file:

        def take(count: int) -> bytearray:
            nonlocal checksum
            if count > size - file.tell():
                raise DamagedError("it is cut short")
            file.readinto(part := bytearray(count))
            checksum = zlib.crc32(part, checksum)
            return part

        def check() -> None:
            if file.read(_WORD.size) != _WORD.pack(checksum):
                raise DamagedError(f"its checksum is wrong at byte {file.tell():,}")

        magic, (version,) = take(len(_MAGIC)), _WORD.unpack(take(_WORD.size))
        if magic != _MAGIC:
            raise DamagedError("it does not begin as a snapshot does")
        check()
        if version != FORMAT_VERSION:
            raise ConfigError(f"{path} has snapshot format {version}, which needs a newer Millpond")
        while file.tell() < size:
            text, descriptors, payload = map(take, _SIZES.unpack(take(_SIZES.size)))
            check()
            yield bytes(text), descriptors, payload
