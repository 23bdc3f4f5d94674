"""Kafka's usual partitioners, and the workers' agreement on which one gives each request its partition.

A partitioner is named by its hash, such as "crc32". "crc32+7" hashes the id as an Avro string behind the header of
schema 7, which is the key that a schema registry's serializer writes.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stream_bandit.columns.hashing import keys_and_sizes
from stream_bandit.columns.kernel import Array, kernel
from stream_bandit.store import Store, StoreUnavailable
from stream_bandit.timing import BackgroundCall, Clock
from stream_bandit.wire.avro.framing import CONFLUENT, CONFLUENT_BYTES, confluent_header

_LOW_32 = 0xFFFFFFFF
_DATABASE_WAIT_S = 2.0
_RETRY_MS = 5000
_MOST_KEY_SCHEMAS = 4


@kernel
def _murmur2(key: Array) -> int:
    factor, whole = 0x5BD1E995, len(key) & ~3
    state = np.int64(0x9747B28C ^ len(key))
    for at in range(0, whole, 4):
        word = np.int64(key[at]) | np.int64(key[at + 1]) << 8 | np.int64(key[at + 2]) << 16
        word = (word | np.int64(key[at + 3]) << 24) * factor & _LOW_32
        state = (state * factor ^ (word ^ word >> 24) * factor) & _LOW_32
    if whole < len(key):
        for at in range(whole, len(key)):
            state ^= np.int64(key[at]) << 8 * (at - whole)
        state = state * factor & _LOW_32
    state = (state ^ state >> 13) * factor & _LOW_32
    return int(state ^ state >> 15) & 0x7FFFFFFF


def _crc_of_byte(state: int) -> int:
    for _ in range(8):
        state = state >> 1 ^ 0xEDB88320 * (state & 1)
    return state


_CRC_TABLE = np.array([_crc_of_byte(byte) for byte in range(256)])


@kernel
def _crc32(key: Array) -> int:
    state = _LOW_32
    for byte in key:
        state = _CRC_TABLE[(state ^ byte) & 0xFF] ^ state >> 8
    return state ^ _LOW_32


@kernel
def _fnv1a(key: Array) -> int:
    state = 0x811C9DC5
    for byte in key:
        state = (state ^ byte) * 0x01000193 & _LOW_32
    return min(state, _LOW_32 + 1 - state)  # This is the absolute value of a signed 32-bit number.


HASHES = ("murmur2", "crc32", "fnv1a")  # The first is preferred when the traffic favours none.


@kernel
def _partitions(hash_number: int, offsets: Array, data: Array, count: int) -> Array:
    partitions = np.empty(len(offsets) - 1, np.int64)
    for row in range(len(partitions)):
        key = data[offsets[row] : offsets[row + 1]]
        hashed = _murmur2(key) if hash_number == 0 else _crc32(key) if hash_number == 1 else _fnv1a(key)
        partitions[row] = np.uint32(hashed) % np.uint32(count)
    return partitions


def ids_to_key_by(records: pa.RecordBatch) -> pa.BinaryArray:
    """Return each request's user_id, or its request_id if it has no user_id or a blank one."""
    ids, users = records["request_id"], records["user_id"]
    if users.null_count < len(users):
        sizes = keys_and_sizes(users)[1]
        # Arrow's functions cost tens of microseconds a call, which a batch of one request would notice.
        if sizes.all():
            return users.view(pa.binary())
        ids = pc.if_else(pa.array(sizes > 0), users, ids)
    return ids.view(pa.binary())


def _offsets(texts: pa.Array) -> Array:
    """Return where each value starts in the array's data buffer, and where the last one ends."""
    return np.frombuffer(texts.buffers()[1], np.int32, len(texts) + 1, 4 * texts.offset)


def keys_for(partitioner: str, ids: pa.BinaryArray) -> pa.BinaryArray:
    """Return the Kafka keys that a producer with this partitioner writes for these ids."""
    _, _, schema_id = partitioner.partition("+")
    if not schema_id:
        return ids
    header, lengths = confluent_header(int(schema_id)), pc.binary_length(ids).dictionary_encode()
    prefixes = pa.array([header + _avro_length(length) for length in lengths.dictionary.to_pylist()], pa.binary())
    return pc.binary_join_element_wise(prefixes.take(lengths.indices), ids, b"")


def _avro_length(length: int) -> bytes:
    rest, written = 2 * length, bytearray()
    while rest > 0x7F:
        written.append(rest & 0x7F | 0x80)
        rest >>= 7
    return bytes([*written, rest])


def partitions_for(partitioner: str, ids: pa.BinaryArray, count: int) -> Array:
    """Return the partition, out of `count`, in which a producer with this partitioner puts each id."""
    keys = keys_for(partitioner, ids)
    offsets, data = _offsets(keys), np.frombuffer(keys.buffers()[2], np.uint8)
    # Numba would compile once more for buffers that happen to be writable.
    offsets.setflags(write=False)
    data.setflags(write=False)
    return _partitions(HASHES.index(partitioner.partition("+")[0]), offsets, data, count)


class PartitionerAgreement:
    """Finds the producers' partitioner, so that their requests need no forwarding, and gives all workers the same one.

    The database holds the candidates that agree on the partition of every request so far. A worker removes some
    before it handles a request on which they differ, and none is ever added. So no user changes partition while the
    choice is narrowed, and the database is not asked again once one candidate is left.
    """

    def __init__(self, store: Store, executor: Executor, clock: Clock) -> None:
        self._store, self._clock = store, clock
        self._candidates: list[str] = []
        self._call: BackgroundCall[list[str]] = BackgroundCall(executor)
        self._next_try_at = 0

    def refresh(self) -> None:
        """Start reading the stored candidates. This also stores them again if the database has lost them."""
        self._call.start(self._store.narrow_partitioners, self._candidates)

    def place(
        self, ids: pa.BinaryArray, partitions: Array, keys: Callable[[], Sequence[bytes | None]], count: int
    ) -> tuple[str, Array]:
        """Return the partitioner and each id's right partition. `partitions` and `keys` are what producers gave."""
        if self._call.is_done:
            self._collect(0)
        while len(self._candidates) != 1:
            placed = {name: partitions_for(name, ids, count) for name in self._candidates}
            first = next(iter(placed), None)
            if first and all(np.array_equal(placed[first], placed[name]) for name in self._candidates[1:]):
                return first, placed[first]
            proposal = self._best_for(ids, partitions, keys(), count)
            if not self._narrow(proposal):
                # Requests cannot wait for the database, and the other workers are likely to make the same choice.
                return proposal[0], partitions_for(proposal[0], ids, count)
        return self._candidates[0], partitions_for(self._candidates[0], ids, count)

    def _best_for(self, ids: pa.BinaryArray, partitions: Array, keys: Sequence[bytes | None], count: int) -> list[str]:
        """Return the candidate that explains the most well-keyed requests, and those that agree with it here."""
        names = self._candidates or [name + suffix for suffix in ("", *_key_schemas(keys)) for name in HASHES]
        placed, given = {name: partitions_for(name, ids, count) for name in names}, pa.array(keys, pa.binary())

        def explained(name: str) -> int:
            well_keyed = pc.equal(given, keys_for(name, ids)).fill_null(False).to_numpy(zero_copy_only=False)
            return int(np.count_nonzero(well_keyed & (placed[name] == partitions)))

        best = placed[max(names, key=explained)]
        return [name for name in names if np.array_equal(placed[name], best)]

    def _narrow(self, proposal: list[str]) -> bool:
        if self._clock.elapsed_ms() < self._next_try_at:
            return False
        if self._call.is_idle:
            self._call.start(self._store.narrow_partitioners, proposal)
        return self._collect(_DATABASE_WAIT_S)

    def _collect(self, timeout_s: float) -> bool:
        with suppress(StoreUnavailable, TimeoutError):
            self._candidates = self._call.collect(timeout_s)
            return True
        self._call.discard()
        if timeout_s:
            self._next_try_at = self._clock.elapsed_ms() + _RETRY_MS
        return False


def _key_schemas(keys: Sequence[bytes | None]) -> list[str]:
    """Return a suffix such as "+7" for each of the first few schemas whose header starts one of these keys."""
    headers = dict.fromkeys(key[1:CONFLUENT_BYTES] for key in keys if key and key.startswith(CONFLUENT))
    return [f"+{int.from_bytes(header)}" for header in list(headers)[:_MOST_KEY_SCHEMAS]]
