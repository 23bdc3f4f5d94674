"""Our own Avro schemas, present and past, the user's schema files, and the plain form in which all are compared."""

import json
from collections.abc import Iterator
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any, TypeAlias

import fastavro
import pyarrow as pa
import pyruhvro
from fastavro.schema import SchemaParseException

from stream_bandit import resources
from stream_bandit.errors import InvalidInput

Schema: TypeAlias = dict[str, Any]

ROLE_OF_KIND = {
    "ad": "catalog",
    "request": "requests",
    "decision": "decisions",
    "click": "clicks",
    "render": "renders",
    "reply": "replies",
}
# fastavro lets the built-in ones escape when a schema has the wrong shape.
PARSE_ERRORS = (SchemaParseException, ValueError, TypeError, KeyError, AttributeError, RecursionError)

_MOST_TYPES = 10_000  # References are written out, so a short schema could otherwise grow without bound.


class OwnSchema:
    """The current version of one kind of record, in each form that the codec needs."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.text = (resources.directory("schemas") / f"{kind}.avsc").read_text("utf-8")
        self.schema: Schema = json.loads(self.text)
        self.parsed = fastavro.parse_schema(self.schema)
        self.fields: dict[str, Schema] = {field["name"]: field for field in self.schema["fields"]}
        self.arrow: pa.Schema = pyruhvro.deserialize_array([], self.text).schema
        self.arrow_types: dict[str, pa.DataType] = {field.name: field.type for field in self.arrow}
        self.plain = plain_schema(self.schema)


@cache
def own_schema(kind: str) -> OwnSchema:
    if kind not in ROLE_OF_KIND:
        raise InvalidInput(f"There is no record kind {kind!r}. The kinds are {', '.join(ROLE_OF_KIND)}.")
    return OwnSchema(kind)


def own_kind_of(schema: Schema) -> str | None:
    """Return which of our kinds a writer schema is a version of, if any."""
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


def plain_schema(schema: Any) -> dict[str, Any]:
    """Return a schema that reads the same bytes, with no logical types, references or annotations.

    A producer's own fields then never fail on a conversion that nobody asked for, such as a date out of range. Raises
    one of PARSE_ERRORS for anything but a record that can be read in bounded time.
    """
    named: dict[str, Any] = {}
    parsed = fastavro.parse_schema(schema, named)
    if not isinstance(parsed, dict) or parsed["type"] != "record":
        raise ValueError("it is not a record")
    serial = count()

    def rewrite(node: Any, inside: tuple[str, ...]) -> Any:
        if (number := next(serial)) > _MOST_TYPES:
            raise ValueError(f"it has more than {_MOST_TYPES} types")
        match node:
            case list():
                return [rewrite(branch, inside) for branch in node]
            case str() if node in inside:
                raise ValueError("it is recursive")
            case str():
                return rewrite(named[node], inside) if node in named else node
            case {"type": "record" | "error"}:
                within = (*inside, node["name"])
                fields = [{"name": field["name"], "type": rewrite(field["type"], within)} for field in node["fields"]]
                return {"type": "record", "name": f"t{number}", "fields": fields}
            case {"type": "enum"}:
                return {"type": "enum", "name": f"t{number}", "symbols": node["symbols"]}
            case {"type": "fixed"}:
                return {"type": "fixed", "name": f"t{number}", "size": node["size"]}
            case {"type": "array"}:
                items = rewrite(node["items"], inside)
                if _takes_no_bytes(items):
                    raise ValueError("it has an array of empty items, so a message could claim any number of them")
                return {"type": "array", "items": items}
            case {"type": "map"}:
                return {"type": "map", "values": rewrite(node["values"], inside)}
        return rewrite(node["type"], inside)

    plain: dict[str, Any] = rewrite(parsed, ())
    return plain


def _takes_no_bytes(node: Any) -> bool:
    match node:
        case {"type": "record"}:
            return all(_takes_no_bytes(field["type"]) for field in node["fields"])
        case "null" | {"type": "fixed", "size": 0}:
            return True
    return False


def types_within(node: Any) -> Iterator[Any]:
    """Yield a plain type and every type nested in it."""
    yield node
    match node:
        case list():
            children = node
        case {"fields": fields}:
            children = [field["type"] for field in fields]
        case {"items": child} | {"values": child}:
            children = [child]
        case _:
            children = []
    for child in children:
        yield from types_within(child)


def without_null(node: Any) -> Any:
    """Return T for an optional T, and any other type as it is."""
    if isinstance(node, list) and len(node) == 2 and "null" in node:
        return node[node.index("null") - 1]
    return node
