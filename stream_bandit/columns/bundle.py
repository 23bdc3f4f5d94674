"""The format of all stored state: named arrays and JSON notes, with a version and a checksum."""

import json
import struct
import zlib
from typing import Any

import numpy as np
from safetensors import numpy as safetensors

from stream_bandit.columns.kernel import Arrays
from stream_bandit.errors import DamagedState

FORMAT_VERSION = 2  # 2 adds prices, renders and frequency caps
_MAGIC = b"SBND"
_HEADER = struct.Struct("<4sII")  # magic, format version, CRC-32 of the rest
_NOTES = "notes.json"


def pack(arrays: Arrays, notes: Any = None) -> bytes:
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    body = safetensors.save({**contiguous, _NOTES: np.frombuffer(json.dumps(notes).encode(), np.uint8)})
    return _HEADER.pack(_MAGIC, FORMAT_VERSION, zlib.crc32(body)) + body


def unpack(data: bytes) -> tuple[Arrays, Any]:
    if len(data) < _HEADER.size or data[:4] != _MAGIC:
        raise DamagedState("These bytes are not stream-bandit state.")
    _, version, checksum = _HEADER.unpack_from(data)
    if version > FORMAT_VERSION:
        raise DamagedState(
            f"The state has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade stream-bandit."
        )
    body = bytes(data[_HEADER.size :])
    if zlib.crc32(body) != checksum:
        raise DamagedState("The state is damaged: its checksum does not match.")
    arrays = dict(sorted(safetensors.load(body).items()))
    return arrays, json.loads(arrays.pop(_NOTES).tobytes())


def nest(**sections: Arrays) -> Arrays:
    return {f"{prefix}/{name}": array for prefix, arrays in sections.items() for name, array in arrays.items()}


def section(arrays: Arrays, prefix: str) -> Arrays:
    start = f"{prefix}/"
    return {name.removeprefix(start): array for name, array in arrays.items() if name.startswith(start)}
