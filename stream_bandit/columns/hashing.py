"""64-bit keys for text. Stored state holds these keys, so the function can never change."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from stream_bandit.columns.kernel import Array, kernel

MISSING = np.uint64(0)  # the key of a null; no text hashes to it
# Each character that `str.strip` removes, as its UTF-8 bytes read as one number.
_SPACES = np.array([int.from_bytes(chr(code).encode()) for code in range(0x3001) if chr(code).isspace()], np.uint64)


@kernel
def mix(word: Any) -> Any:
    """Scramble a uint64, or an array of them, one to one. This is SplitMix64's finaliser."""
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


@kernel
def unit_interval(word: Any) -> Any:
    """Map a key to a number in (0, 1), for random draws that must be the same every time and on every worker."""
    return ((word >> np.uint64(12)) + 0.5) / 2.0**52


@kernel
def _read_word(data: Array, start: int, size: int) -> np.uint64:
    word = np.uint64(0)
    for at in range(size):
        word = (word << np.uint64(8)) | np.uint64(data[np.uint64(start) + np.uint64(at)])
    return word


@kernel
def _is_blank(data: Array, start: int, end: int) -> bool:
    """Whether these bytes of UTF-8 hold nothing but white space."""
    while start < end:
        size = 1 if data[start] < 0x80 else 2 if data[start] < 0xE0 else 3
        character, is_space = _read_word(data, start, min(size, end - start)), False
        for space in _SPACES:
            is_space |= character == space
        if not is_space:
            return False
        start += size
    return True


@kernel
def _hash_slices(offsets: Array, skip: int, data: Array) -> tuple[Array, Array]:
    """Return the key and the length of each slice of the bytes, leaving out its first `skip` bytes."""
    keys = np.empty(len(offsets) - 1, np.uint64)
    sizes = np.empty(len(keys), np.int32)
    for row in range(len(keys)):
        start, end = offsets[row] + skip, offsets[row + 1]
        state = mix(np.uint64(end - start) + np.uint64(0x9E3779B97F4A7C15))
        for chunk in range(start, end, 8):
            # With a constant size, the compiler reads a whole chunk in one instruction.
            word = _read_word(data, chunk, 8) if chunk + 8 <= end else _read_word(data, chunk, end - chunk)
            state = mix(state ^ word)
        keys[row] = max(state, np.uint64(1))
        may_be_blank = start < end and not 0x20 < data[start] < 0x80
        sizes[row] = 0 if may_be_blank and _is_blank(data, start, end) else end - start
    return keys, sizes


def keys_and_sizes(text: pa.StringArray) -> tuple[Array, Array]:
    """Return each string's uint64 key (MISSING for a null) and its length in bytes (0 if it is blank)."""
    if text.null_count == len(text):
        return np.zeros(len(text), np.uint64), np.zeros(len(text), np.int32)
    _, offset_buffer, data_buffer = text.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32, len(text) + 1, 4 * text.offset)
    data = np.frombuffer(data_buffer or b"", np.uint8)
    # Numba would compile once more for buffers that happen to be writable.
    offsets.setflags(write=False)
    data.setflags(write=False)
    keys, sizes = _hash_slices(offsets, 0, data)
    if text.null_count:
        is_null = text.is_null().to_numpy(zero_copy_only=False)
        keys[is_null], sizes[is_null] = MISSING, 0
    return keys, sizes


def keys_and_sizes_of_list(texts: list[Any]) -> tuple[Array, Array] | None:
    """Do what `keys_and_sizes` does for a list, at half the cost of going through Arrow.

    Returns None if any item is not a valid string, or holds a NUL. The caller must then go through Arrow.
    """
    try:
        data = np.frombuffer(("\0" + "\0".join(texts) + "\0").encode(), np.uint8)
    except (TypeError, UnicodeError):
        return None
    offsets = (data == 0).nonzero()[0].astype(np.int32)
    offsets.setflags(write=False)
    return _hash_slices(offsets, 1, data) if len(offsets) == len(texts) + 1 and len(data) < 2**31 else None


def keys_of(text: pa.StringArray | Sequence[str | None]) -> Array:
    """Return each string's uint64 key, and MISSING for a null."""
    if isinstance(text, list) and (hashed := keys_and_sizes_of_list(text)):
        return hashed[0]
    return keys_and_sizes(text if isinstance(text, pa.Array) else pa.array(text, pa.string()))[0]


def id_keys(keys: Array, sizes: Array) -> Array:
    """Return the keys of ids, given `keys_and_sizes`. A blank id is no id, so its key is MISSING."""
    if np.count_nonzero(sizes) < len(sizes):
        keys[sizes == 0] = MISSING
    return keys


@lru_cache(maxsize=4096)
def key_of(text: str) -> np.uint64:
    """Return the key of one string."""
    return np.uint64(keys_of([text])[0])
