"""Finds the schema that wrote a message, from its header."""

from collections.abc import Iterable, Mapping

from cachetools import LRUCache, TTLCache

from stream_bandit.errors import InvalidInput
from stream_bandit.wire.avro import framing
from stream_bandit.wire.avro.registry import Registry
from stream_bandit.wire.avro.resolution import Resolver
from stream_bandit.wire.avro.schemas import Schema, own_schema, released_schemas

_MOST_SCHEMAS, _MOST_REFUSALS = 1_000, 10_000
_REFUSAL_S = 10  # A flood with one unknown id asks the registry once, and an id imported later is still found.


class Writers:
    def __init__(
        self,
        registry: Registry | None,
        subjects: Mapping[str, str],
        extra: Iterable[Schema],
        bare: Mapping[str, Schema],
    ) -> None:
        self._registry, self._subjects = registry, subjects
        schemas = (*extra, *released_schemas())
        self._by_header = {header: schema for schema in schemas for header in framing.single_object_headers(schema)}
        self._bare = {kind: Resolver(own_schema(kind), schema) for kind, schema in bare.items()}
        self._resolvers: LRUCache[tuple[str, bytes], Resolver] = LRUCache(_MOST_SCHEMAS)
        self._refusals: TTLCache[tuple[str, bytes], str] = TTLCache(_MOST_REFUSALS, _REFUSAL_S)

    def takes_bare(self, kind: str) -> bool:
        return kind in self._bare

    def find(self, kind: str, header: bytes) -> tuple[Resolver, int]:
        """What reads messages that start with these bytes, and where their body starts."""
        # A bare record can look like Confluent framing, but not like a fingerprint that we know.
        if kind in self._bare and header not in self._by_header:
            return self._bare[kind], 0
        if fault := framing.fault_of(header):
            raise InvalidInput(fault)
        key = kind, header
        if key not in self._resolvers:
            if refusal := self._refusals.get(key):
                raise InvalidInput(refusal)
            try:
                self._resolvers[key] = Resolver(own_schema(kind), self._schema(kind, header))
            except InvalidInput as error:
                self._refusals[key] = str(error)
                raise
        return self._resolvers[key], len(header)

    def _schema(self, kind: str, header: bytes) -> Schema:
        if header in self._by_header:
            return self._by_header[header]
        if header.startswith(framing.SINGLE_OBJECT):
            raise InvalidInput(f"no known schema has the fingerprint {header[2:].hex()}: add it to writer_schemas")
        if self._registry is None:
            raise InvalidInput("the message has Confluent framing, and no registry is set")
        schema_id = int.from_bytes(header[1:], signed=True)
        if schema_id <= 0:
            raise InvalidInput(f"{schema_id} is not a possible schema id")
        return self._registry.schema(schema_id, self._subjects[kind])
