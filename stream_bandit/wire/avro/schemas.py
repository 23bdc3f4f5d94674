"""Our own Avro schemas, present and past, and schema files named by the user."""

import json
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import fastavro
import pyarrow as pa

from stream_bandit import resources
from stream_bandit.errors import InvalidInput
from stream_bandit.wire.avro import bulk
from stream_bandit.wire.avro.plain import PARSE_ERRORS, plain_schema

Schema: TypeAlias = dict[str, Any]

ROLE_OF_KIND = {
    "ad": "catalog",
    "request": "requests",
    "decision": "decisions",
    "click": "clicks",
    "render": "renders",
    "reply": "replies",
}


class OwnSchema:
    """The current version of one kind of record, in each form that the codec needs."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.text = (resources.directory("schemas") / f"{kind}.avsc").read_text("utf-8")
        self.schema: Schema = json.loads(self.text)
        self.parsed = fastavro.parse_schema(self.schema)
        self.fields: dict[str, Schema] = {field["name"]: field for field in self.schema["fields"]}
        self.arrow: pa.Schema = bulk.arrow_schema(self.schema)
        self.arrow_types: dict[str, pa.DataType] = {field.name: field.type for field in self.arrow}
        self.plain = plain_schema(self.schema)


@cache
def own_schema(kind: str) -> OwnSchema:
    if kind not in ROLE_OF_KIND:
        raise InvalidInput(f"There is no record kind {kind!r}. The kinds are {', '.join(ROLE_OF_KIND)}.")
    return OwnSchema(kind)


def own_kind_of(schema: Schema) -> str | None:
    """Which of our kinds a writer schema is a version of, if any."""
    namespace, _, name = f"{schema.get('namespace')}.{schema['name']}".rpartition(".")
    ours = namespace.rpartition(".")[2] == "stream_bandit" and name.lower() in ROLE_OF_KIND
    return name.lower() if ours else None


def read_schema_file(path: Path) -> Schema:
    try:
        schema: Schema = json.loads(path.read_bytes())
        plain_schema(schema)
    except OSError as error:
        raise InvalidInput(f"Cannot read the schema file {path}: {error.strerror}.") from None
    except PARSE_ERRORS as error:
        raise InvalidInput(f"{path} is not a usable Avro schema: {error}") from None
    return schema


@cache
def released_schemas() -> list[Schema]:
    return [read_schema_file(path) for path in sorted(resources.directory("schemas").rglob("*.avsc"))]
