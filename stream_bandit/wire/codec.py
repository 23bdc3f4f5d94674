"""Turns Kafka values into records and back. A bad message is rejected with its cause, and the rest go on."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from functools import cache
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stream_bandit import limits
from stream_bandit.columns.kernel import Array
from stream_bandit.engine import Events, Requests
from stream_bandit.errors import InvalidInput
from stream_bandit.settings import Settings
from stream_bandit.wire.avro import bodies, framing
from stream_bandit.wire.avro.registry import Backoff, Registry
from stream_bandit.wire.avro.resolution import Resolver, WriterSchemas
from stream_bandit.wire.avro.schemas import ROLE_OF_KIND, own_schema, read_schema_file
from stream_bandit.wire.records import events_of, requests_of, time_faults

_Batch = TypeVar("_Batch", Requests, Events)


class Decoded(NamedTuple):
    records: pa.RecordBatch  # These have our current schema.
    rows: Array  # The index of each record's message, ascending.
    rejected: list[tuple[int, str]]  # The index and cause, ascending. Tombstones are neither kept nor rejected.

    def without(self, faults: Iterable[tuple[Array, str]]) -> "Decoded":
        """Also reject the records in these masks, each for the first cause that applies."""
        causes: dict[int, str] = {}
        for mask, cause in faults:
            causes = dict.fromkeys(mask.nonzero()[0].tolist(), cause) | causes
        if not causes:
            return self
        kept = np.delete(np.arange(len(self.rows)), list(causes))
        rejected = self.rejected + [(int(self.rows[at]), cause) for at, cause in causes.items()]
        return Decoded(self.records.take(kept), self.rows[kept], sorted(rejected))


class Codec:
    """Encodes and decodes each kind of record.

    With a registry, any call may raise RegistryUnavailable. It has then changed nothing, and can be repeated.
    """

    def __init__(
        self,
        registry: Registry | None = None,
        topics: Mapping[str, str] | None = None,
        writer_schemas: Iterable[Path] = (),
        bare_schemas: Mapping[str, Path] | None = None,
    ) -> None:
        """`topics` (needed with a registry) and `bare_schemas` are by record kind."""
        self._registry = registry
        self._subjects = {kind: f"{topic}-value" for kind, topic in (topics or {}).items()}
        bare = {kind: read_schema_file(path) for kind, path in (bare_schemas or {}).items()}
        self._writers = WriterSchemas(registry, self._subjects, map(read_schema_file, writer_schemas), bare)
        self._headers: dict[str, bytes] = {}

    @classmethod
    def from_settings(
        cls, settings: Settings, elapsed_ms: Callable[[], int] | None = None, executor: Executor | None = None
    ) -> Self:
        """Build a codec. A worker passes its clock and executor, which time and run retries of registry calls."""
        backoff = Backoff(elapsed_ms, executor)
        roles: dict[str, Any] = ROLE_OF_KIND
        return cls(
            Registry(settings.registry, settings.registry_config, backoff) if settings.registry else None,
            {kind: settings.topic(role) for kind, role in roles.items()},
            settings.writer_schemas,
            {kind: settings.bare_schemas[role] for kind, role in roles.items() if role in settings.bare_schemas},
        )

    def prepare(self, kind: str) -> bytes:
        """Return the header that we write. With a registry, the first call registers our schema."""
        if kind not in self._headers:
            own = own_schema(kind)
            if self._registry is None or self._writers.takes_bare(kind):
                self._headers[kind] = framing.single_object_header(own.schema)
            else:
                schema_id = self._registry.register(self._subjects[kind], own.text)
                self._headers[kind] = framing.confluent_header(schema_id)
        return self._headers[kind]

    def encode(self, kind: str, records: pa.RecordBatch) -> list[bytes]:
        return bodies.write_batch(records, own_schema(kind).text, self.prepare(kind))

    def encode_record(self, kind: str, record: Mapping[str, Any]) -> bytes:
        message = self.prepare(kind) + bodies.write_record(own_schema(kind), record)
        if len(message) > _most_bytes(kind):
            raise InvalidInput(limits.MESSAGE_TOO_LARGE)
        return message

    def decode_record(self, kind: str, value: bytes) -> dict[str, Any]:
        if len(value) > _most_bytes(kind):
            raise InvalidInput(limits.MESSAGE_TOO_LARGE)
        resolver, skip = self._writers.find(kind, framing.header_of(value))
        return resolver.read_one(value[skip:])

    def decode(self, kind: str, values: Sequence[bytes | None], now_ms: int | None = None) -> Decoded:
        """Decode a batch. With `now_ms`, also reject times that are in seconds or far ahead."""
        rejected: list[tuple[int, str]] = []
        parts, kept = [], []
        for (resolver, skip), (rows, messages) in self._by_writer(kind, values, rejected).items():
            records, causes = resolver.read(messages, skip)
            rejected += [(int(rows[at]), cause) for at, cause in causes.items()]
            parts.append(records)
            kept.append(np.delete(rows, list(causes)) if causes else rows)
        if len(parts) == 1:
            records, rows = parts[0], kept[0]
        elif parts:
            rows = np.concatenate(kept)
            order = rows.argsort(kind="stable")
            records, rows = pa.concat_batches(parts).take(order), rows[order]
        else:
            records, rows = pa.RecordBatch.from_pylist([], own_schema(kind).arrow), np.empty(0, np.int64)
        decoded = Decoded(records, rows, sorted(rejected))
        return decoded if now_ms is None else decoded.without(time_faults(records, now_ms))

    def requests(self, values: Sequence[bytes | None], now_ms: int | None) -> tuple[Decoded, Requests]:
        """Decode requests, and return them also as the engine's batch."""
        return _usable(self.decode("request", values, now_ms), requests_of)

    def events(self, kind: str, values: Sequence[bytes | None], now_ms: int | None) -> tuple[Decoded, Events]:
        """Decode events of a kind such as "click" or "render", and return them also as the engine's batch."""
        return _usable(self.decode(kind, values, now_ms), events_of)

    def _by_writer(
        self, kind: str, values: Sequence[bytes | None], rejected: list[tuple[int, str]]
    ) -> dict[tuple[Resolver, int], tuple[Array, Sequence[bytes]]]:
        most = _most_bytes(kind)
        messages = cast(Sequence[bytes], values)
        if _all_alike(values, most):
            groups = {framing.header_of(messages[0]): np.arange(len(values))}
        else:
            column = pa.array(values, pa.binary())
            oversized = pc.binary_length(column).fill_null(0).to_numpy() > most
            rejected += zip(oversized.nonzero()[0].tolist(), repeat(limits.MESSAGE_TOO_LARGE))
            groups = framing.rows_by_header(pc.if_else(oversized, None, column) if oversized.any() else column)
        found = defaultdict(list)
        for header, rows in groups.items():
            try:
                found[self._writers.find(kind, header)].append(rows)
            except InvalidInput as error:
                rejected += zip(rows.tolist(), repeat(str(error)))
        by_writer = {}
        for writer, parts in found.items():
            rows = parts[0] if len(parts) == 1 else np.sort(np.concatenate(parts))
            by_writer[writer] = rows, messages if len(rows) == len(values) else [messages[row] for row in rows.tolist()]
        return by_writer


def _most_bytes(kind: str) -> int:
    # A decision repeats a request that may itself be at the limit, and must always be readable for recovery.
    return 2**31 - 1 if kind == "decision" else limits.MAX_MESSAGE_BYTES


def _all_alike(values: Sequence[Any], most_bytes: int) -> bool:
    """Return whether the batch has no tombstone, nothing too large, and one header throughout."""
    if not values or not all(values) or max(map(len, values)) > most_bytes:
        return False
    header = framing.header_of(values[0])
    # Whatever sorts between two values with a prefix has that prefix too, and comparing is quicker than testing each.
    return not framing.fault_of(header) and min(values).startswith(header) and max(values).startswith(header)


def _usable(decoded: Decoded, batch_of: Callable[[pa.RecordBatch], _Batch]) -> tuple[Decoded, _Batch]:
    batch = batch_of(decoded.records)
    usable = decoded.without(batch.faults())
    return usable, batch if usable is decoded else batch.take(np.searchsorted(decoded.rows, usable.rows))


@cache
def _default_codec() -> Codec:
    return Codec()


def encode(kind: str, record: Mapping[str, Any]) -> bytes:
    """Return a record (of a kind in schemas/, such as "request") as a Kafka value, in Avro single-object encoding.

    Times are epoch milliseconds. Fields that are left out take their defaults.
    """
    return _default_codec().encode_record(kind, record)


def decode(kind: str, value: bytes) -> dict[str, Any]:
    """Return a single-object Kafka value as a dict with every field. Raises InvalidInput, naming the cause."""
    return _default_codec().decode_record(kind, value)
