"""Rewrites a schema as a plain one that reads the same bytes: no logical types, references or annotations.

A producer's own fields then never fail on a conversion (a date out of range, say) that nobody asked for.
"""

from collections.abc import Iterator
from itertools import count
from typing import Any

import fastavro
from fastavro.schema import SchemaParseException

# fastavro lets the built-in ones escape when a schema has the wrong shape.
PARSE_ERRORS = (SchemaParseException, ValueError, TypeError, KeyError, AttributeError, RecursionError)

_MOST_TYPES = 10_000  # References are written out, so a short schema could otherwise grow without bound.


def plain_schema(schema: Any) -> dict[str, Any]:
    """Raises one of PARSE_ERRORS for anything but a record that can be read in bounded time."""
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
    """A plain type and every type nested in it."""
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
    """T for an optional T; any other type as it is."""
    if isinstance(node, list) and len(node) == 2 and "null" in node:
        return node[node.index("null") - 1]
    return node
