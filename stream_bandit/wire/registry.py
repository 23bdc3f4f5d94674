"""The schema registry, through confluent-kafka's client. It tells "no such schema" from "ask again later"."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

import fastavro

from stream_bandit.errors import InvalidInput, StreamBanditError
from stream_bandit.wire.plain import PARSE_ERRORS
from stream_bandit.wire.schemas import Schema

# The client would wait for ever, and retry with long sleeps. The worker retries by itself, and must keep polling.
_DEFAULTS = {"timeout": "3", "max.retries": "0"}
_NUMBERS = {
    "timeout",
    "max.retries",
    "retries.wait.ms",
    "retries.max.wait.ms",
    "cache.capacity",
    "cache.latest.ttl.sec",
}
_SUBJECT_NOT_FOUND, _SCHEMA_NOT_FOUND = 40401, 40403
_REFUSALS = {409: "it is incompatible with the subject's earlier versions", 422: "the registry does not accept it"}
_HINTS = dict.fromkeys((401, 403), " Check the credentials in registry_config.")
_HINTS[404] = " Check the path in --registry: it must lead to Confluent's API, as Apicurio's /apis/ccompat/v6 does."


class RegistryUnavailable(StreamBanditError):
    """The registry gave no usable answer. Nothing is wrong with the messages: wait, then try them again."""


class Registry:
    def __init__(self, url: str, config: Mapping[str, str]) -> None:
        # Imported here because it takes a third of a second, which users without a registry need not pay.
        from confluent_kafka import schema_registry

        self._library = schema_registry
        if not all(part.strip().startswith(("http://", "https://")) for part in url.split(",")):
            raise InvalidInput("registry must be a URL that starts with http:// or https://.")
        try:
            given = {**_DEFAULTS, **config, "url": url}
            typed = {name: float(value) if name in _NUMBERS else value for name, value in given.items()}
            self._client = schema_registry.SchemaRegistryClient(typed)
        except (ValueError, TypeError, OSError) as error:
            raise InvalidInput(f"registry_config cannot be used: {error}") from None

    def schema(self, schema_id: int) -> Schema:
        """Raises InvalidInput if the registry answers that there is no such Avro schema."""
        with self._asking({_SCHEMA_NOT_FOUND: f"the registry has no schema with id {schema_id}"}):
            found = self._client.get_schema(schema_id)
            texts = self._texts(found)
        if found.schema_type not in (None, "AVRO"):
            raise InvalidInput(f"schema {schema_id} is {found.schema_type}, not Avro")
        try:
            return _inlined([json.loads(text) for text in texts])
        except PARSE_ERRORS as error:
            raise InvalidInput(f"schema {schema_id} cannot be used: {error}") from None

    def register(self, subject: str, text: str) -> int:
        """Looks before it writes, so read access is enough once the schema is there."""
        schema = self._library.Schema(text, "AVRO")
        refusals = {status: f"Cannot register our schema under {subject}: {why}." for status, why in _REFUSALS.items()}
        with self._asking(refusals):
            try:
                return cast(int, self._client.lookup_schema(subject, schema).schema_id)
            except self._library.SchemaRegistryError as error:
                if error.error_code not in (_SUBJECT_NOT_FOUND, _SCHEMA_NOT_FOUND):
                    raise
            return self._client.register_schema(subject, schema)

    def _texts(self, schema: Any) -> list[str]:
        """A schema's text, after those of the schemas it refers to."""
        if not schema.schema_str:
            self._client.clear_caches()  # It would give this same answer from now on.
            raise LookupError("the answer holds no schema")
        texts = []
        for reference in schema.references or ():
            texts += self._texts(self._client.get_version(reference.subject, reference.version, deleted=True).schema)
        return list(dict.fromkeys([*texts, schema.schema_str]))

    @contextmanager
    def _asking(self, refusals: Mapping[int, str]) -> Iterator[None]:
        """`refusals` are the final answers, by error code or HTTP status. No library text is passed on: the URL
        in it may hold a password."""
        try:
            yield
        except self._library.SchemaRegistryError as error:
            status = error.http_status_code
            if refusal := refusals.get(error.error_code) or refusals.get(status):
                raise InvalidInput(refusal) from None
            hint = _HINTS.get(status, "")
            raise RegistryUnavailable(f"The schema registry answered with HTTP {status}.{hint}") from None
        except Exception as error:  # The client passes on whatever its HTTP, OAuth and JSON libraries raise.
            raise RegistryUnavailable(
                f"Cannot reach the schema registry ({type(error).__name__}). Check --registry."
            ) from None


def _inlined(schemas: list[Any]) -> Schema:
    """The last schema, with the types that it takes from the earlier ones written out."""
    if len(schemas) == 1:
        return cast(Schema, schemas[0])
    named: dict[str, Any] = {}
    for schema in schemas:
        parsed = fastavro.parse_schema(schema, named)
    unseen = dict(named)

    def define(node: Any) -> Any:
        match node:
            case str() if node in unseen:
                return define(unseen[node])
            case list():
                return [define(branch) for branch in node]
            case {"fields": fields}:
                unseen.pop(node["name"])
                fields = [{**field, "type": define(field["type"])} for field in fields]
                return {"type": "record", "name": node["name"], "fields": fields}
            case {"name": name}:
                unseen.pop(name)
            case {"items": items}:
                return {**node, "items": define(items)}
            case {"values": values}:
                return {**node, "values": define(values)}
        return node

    return cast(Schema, define(parsed))
