"""Talks to the schema registry, and tells a schema that it will never give from an outage that may pass."""

import json
import re
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent.futures import Executor, Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar, cast
from urllib.parse import quote

import fastavro
from cachetools import LRUCache

from stream_bandit.errors import InvalidInput, StreamBanditError
from stream_bandit.wire.avro.schemas import PARSE_ERRORS, Schema

_Answer = TypeVar("_Answer")

# The client would wait for ever, and retry with long sleeps. The worker retries by itself, and must keep polling.
_DEFAULTS = {"timeout": "3", "max.retries": "0"}
_NUMBERS: dict[str, Callable[[str], float]] = {
    **dict.fromkeys(("timeout", "cache.latest.ttl.sec", "retries.wait.ms", "retries.max.wait.ms"), float),
    **dict.fromkeys(("max.retries", "cache.capacity"), lambda text: int(float(text))),
}
_FORBIDDEN, _SUBJECT_NOT_FOUND, _VERSION_NOT_FOUND, _SCHEMA_NOT_FOUND = 403, 40401, 40402, 40403
_NOT_FOUND = (_SUBJECT_NOT_FOUND, _VERSION_NOT_FOUND, _SCHEMA_NOT_FOUND)
_REFUSALS = {409: "it is incompatible with the subject's earlier versions", 422: "the registry does not accept it"}
_HINTS = dict.fromkeys((401, _FORBIDDEN), " Check the credentials in registry_config.")
_HINTS[404] = " Check the path in --registry: it must lead to Confluent's API, as Apicurio's /apis/ccompat/v6 does."
_FIRST_WAIT_MS, _LONGEST_WAIT_MS = 250, 5_000
_LONGEST_RETRY_AFTER_S = 300
_MOST_FAILURES = 100


class RegistryUnavailable(StreamBanditError):
    """The registry gave no usable answer. Nothing is wrong with the messages: wait, then try them again."""


class _Forbidden(RegistryUnavailable):
    """HTTP 403, which may be about one schema or about the credentials."""


@dataclass
class _Failure:
    cause: str
    wait_ms: int
    retry_at: int
    retry: Future[Any] | None = None


class Backoff:
    """Spaces out the attempts at a call that fails. Between them, the call fails at once with its last cause.

    With an executor, only the first attempt runs on the caller's thread, so a registry that hangs delays it once.
    """

    def __init__(self, elapsed_ms: Callable[[], int] | None = None, executor: Executor | None = None) -> None:
        self._elapsed_ms = elapsed_ms or (lambda: time.monotonic_ns() // 1_000_000)
        self._executor = executor
        self._failures: LRUCache[Hashable, _Failure] = LRUCache(_MOST_FAILURES)
        self._paused_until = 0

    def pause(self, seconds: float) -> None:
        """Make no attempt at any call for this long."""
        self._paused_until = self._elapsed_ms() + round(1000 * seconds)

    def call(self, key: Hashable, attempt: Callable[[], _Answer]) -> _Answer:
        failure, now = self._failures.get(key), self._elapsed_ms()
        if failure is None:
            if now < self._paused_until:
                raise RegistryUnavailable("The schema registry has asked for a pause (Retry-After).")
        elif failure.retry is not None and failure.retry.done():
            attempt = failure.retry.result
        elif failure.retry is not None or now < max(failure.retry_at, self._paused_until):
            raise RegistryUnavailable(failure.cause)
        elif self._executor is not None:
            failure.retry = self._executor.submit(attempt)
            raise RegistryUnavailable(failure.cause)

        self._failures.pop(key, None)
        try:
            return attempt()
        except RegistryUnavailable as error:
            wait_ms = min(2 * failure.wait_ms, _LONGEST_WAIT_MS) if failure else _FIRST_WAIT_MS
            self._failures[key] = _Failure(str(error), wait_ms, self._elapsed_ms() + wait_ms)
            raise


class Registry:
    def __init__(self, url: str, config: Mapping[str, str], backoff: Backoff) -> None:
        # Imported here because it takes a third of a second, which users without a registry need not pay.
        from confluent_kafka import schema_registry

        self._library, self._backoff = schema_registry, backoff
        if not all(part.strip().startswith(("http://", "https://")) for part in url.split(",")):
            raise InvalidInput("registry must be a URL that starts with http:// or https://.")
        try:
            given = {**_DEFAULTS, **config, "url": url}
            typed = {name: _NUMBERS[name](value) if name in _NUMBERS else value for name, value in given.items()}
            client = schema_registry.SchemaRegistryClient(typed)
        except (ValueError, TypeError, OSError, OverflowError) as error:
            raise InvalidInput(f"registry_config cannot be used: {error}") from None
        # The public methods hide Retry-After and the subject of a schema, and answer from a cache. So only the
        # client's HTTP layer is used, which does the authentication, TLS and failover between URLs.
        self._http = client._rest_client
        self._http.session.event_hooks["response"].append(self._honour_retry_after)
        self._readable: tuple[int, str] | None = None  # An id, with its subject, that these credentials may read.

    def schema(self, schema_id: int, subject: str) -> Schema:
        """Fetch a writer schema. Raises InvalidInput if the registry lacks or forbids it, or if it is not Avro."""
        return self._backoff.call((schema_id, subject), lambda: self._fetch_unless_forbidden(schema_id, subject))

    def register(self, subject: str, text: str) -> int:
        """Return our schema's id. This looks before it writes, so read access is enough once the schema is there."""
        return self._backoff.call(subject, lambda: self._register(subject, text))

    def _register(self, subject: str, text: str) -> int:
        path, body = _subject_path(subject), {"schema": text}
        refusals = {status: f"Cannot register our schema under {subject}: {why}." for status, why in _REFUSALS.items()}
        with self._translating_errors(refusals):
            try:
                schema_id = int(self._http.post(path, body)["id"])
            except self._library.SchemaRegistryError as error:
                if error.error_code not in _NOT_FOUND:
                    raise
                schema_id = int(self._http.post(f"{path}/versions", body)["id"])
        self._readable = self._readable or (schema_id, subject)
        return schema_id

    def _fetch_unless_forbidden(self, schema_id: int, subject: str) -> Schema:
        try:
            return self._fetch(schema_id, subject)
        except _Forbidden:
            if self._readable is None:
                raise
        # If a schema that was readable is now refused too, the credentials are at fault, and this raises.
        with suppress(InvalidInput):
            self._fetch(*self._readable)
        try:
            return self._fetch(schema_id, subject)  # The credentials may have been repaired between those two calls.
        except _Forbidden:
            raise InvalidInput(f"the registry forbids reading schema {schema_id} (HTTP 403)") from None

    def _fetch(self, schema_id: int, subject: str) -> Schema:
        missing = f"the registry has no schema with id {schema_id}"
        with self._translating_errors({_SCHEMA_NOT_FOUND: missing}):
            try:
                # Ids are unique only within a context, and the registry finds the context from the subject.
                found = self._http.get(f"schemas/ids/{schema_id}", {"subject": subject})
            except self._library.SchemaRegistryError as error:
                if error.error_code not in _NOT_FOUND and error.http_status_code != _FORBIDDEN:
                    raise
                # The producer may name its subjects after its records, not after the topic.
                found = self._http.get(f"schemas/ids/{schema_id}")
        with self._translating_errors(
            dict.fromkeys(_NOT_FOUND, f"schema {schema_id} refers to one that the registry lacks")
        ):
            texts = self._texts(found)
        self._readable = self._readable or (schema_id, subject)
        if found.get("schemaType") not in (None, "AVRO"):
            raise InvalidInput(f"schema {schema_id} is {found['schemaType']}, not Avro")
        try:
            return _inlined([json.loads(text) for text in texts])
        except PARSE_ERRORS as error:
            raise InvalidInput(f"schema {schema_id} cannot be used: {error}") from None

    def _texts(self, found: Mapping[str, Any]) -> list[str]:
        """Return a schema's text, after those of the schemas that it refers to."""
        if not found["schema"]:
            raise LookupError("the answer holds no schema")
        # A subject in a context is written ":.context:name". A reference with no context is in that of its schema.
        context = re.match(r":\.[^:]*:", found.get("subject") or "")
        texts = []
        for reference in found.get("references") or ():
            subject = reference["subject"]
            if context and not subject.startswith(":."):
                subject = context[0] + subject
            path = f"{_subject_path(subject)}/versions/{int(reference['version'])}"
            texts += self._texts(self._http.get(path, {"deleted": "true"}))
        return list(dict.fromkeys([*texts, found["schema"]]))

    def _honour_retry_after(self, response: Any) -> None:
        if response.is_error and (given := response.headers.get("Retry-After")):
            with suppress(ValueError, OverflowError):  # It is a number of seconds, or a date.
                seconds = int(given) if given.isdigit() else parsedate_to_datetime(given).timestamp() - time.time()
                self._backoff.pause(min(seconds, _LONGEST_RETRY_AFTER_S))

    @contextmanager
    def _translating_errors(self, refusals: Mapping[int, str]) -> Iterator[None]:
        """Turn the client's errors into ours, without their text, since a URL in it may hold a password.

        `refusals` has the messages for answers that are final, by error code or HTTP status.
        """
        try:
            yield
        except self._library.SchemaRegistryError as error:
            status = error.http_status_code
            if refusal := refusals.get(error.error_code) or refusals.get(status):
                raise InvalidInput(refusal) from None
            kind = _Forbidden if status == _FORBIDDEN else RegistryUnavailable
            raise kind(f"The schema registry answered with HTTP {status}.{_HINTS.get(status, '')}") from None
        except Exception as error:  # The client passes on whatever its HTTP, OAuth and JSON libraries raise.
            raise RegistryUnavailable(
                f"Cannot reach the schema registry ({type(error).__name__}). Check --registry."
            ) from None


def _subject_path(subject: str) -> str:
    return f"subjects/{quote(subject, safe='')}"


def _inlined(schemas: list[Any]) -> Schema:
    """Return the last schema, with the types that it takes from the earlier ones written out."""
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
