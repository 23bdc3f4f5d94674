"""The format of all stored state: named arrays and JSON notes, with a version and a checksum."""

import json
import struct
import zlib
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
from safetensors import numpy as safetensors

from stream_bandit.columns.kernel import Arrays
from stream_bandit.errors import DamagedState

# A bundle carries the oldest version that describes its layout. Evidence, leases and offsets are still written as
# version 2, so that workers of the previous release can read them during a rolling upgrade.
OLDEST_VERSION, NEWEST_VERSION = 2, 3
_MAGIC = b"SBND"
_HEADER = struct.Struct("<4sII")  # magic, format version, CRC-32 of the rest
_NOTES = "notes.json"
_Value = TypeVar("_Value")


def pack(arrays: Arrays, notes: Any = None, version: int = OLDEST_VERSION) -> bytes:
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    body = safetensors.save({**contiguous, _NOTES: np.frombuffer(json.dumps(notes).encode(), np.uint8)})
    return _HEADER.pack(_MAGIC, version, zlib.crc32(body)) + body


def version_of(data: bytes) -> int:
    if len(data) < _HEADER.size or data[:4] != _MAGIC:
        raise DamagedState("These bytes are not stream-bandit state.")
    version: int = _HEADER.unpack_from(data)[1]
    if not OLDEST_VERSION <= version <= NEWEST_VERSION:
        raise DamagedState(
            f"The state has format version {version}, and this release reads {OLDEST_VERSION} to {NEWEST_VERSION}."
            + " Upgrade stream-bandit." * (version > NEWEST_VERSION)
        )
    return version


def unpack(data: bytes) -> tuple[Arrays, Any]:
    version_of(data)
    body = bytes(data[_HEADER.size :])
    if zlib.crc32(body) != _HEADER.unpack_from(data)[2]:
        raise DamagedState("The state is damaged: its checksum does not match.")
    arrays = dict(sorted(safetensors.load(body).items()))
    return arrays, json.loads(arrays.pop(_NOTES).tobytes())


def nest(**sections: Mapping[str, _Value]) -> dict[str, _Value]:
    """Join several mappings into one, whose keys are paths of the form section/name."""
    return {f"{prefix}/{name}": value for prefix, values in sections.items() for name, value in values.items()}


def section(values: Mapping[str, _Value], prefix: str) -> dict[str, _Value]:
    """Return one of the mappings that `nest` joined."""
    start = f"{prefix}/"
    return {name.removeprefix(start): value for name, value in values.items() if name.startswith(start)}
