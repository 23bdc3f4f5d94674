"""Vowpal Wabbit's decision logs (DSJSON), as the rows of an ordinary log."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from stream_bandit.errors import InvalidInput
from stream_bandit.tables import Record

_DSJSON_KEYS = {"a", "c", "p"}  # These hold the ranked actions, the context and the probabilities.


def _leaves(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield each feature's path and value. Objects are namespaces, and a name that starts with _ is no feature."""
    if isinstance(value, dict):
        for name, inner in value.items():
            if not name.startswith("_"):
                yield from _leaves(inner, (*path, name))
    elif isinstance(value, list):
        for at, inner in enumerate(value):
            yield from _leaves(inner, path if isinstance(inner, dict) else (*path[:-1], f"{path[-1]}_{at}"))
    elif value is not None:
        yield path, value


def _row(event: dict[str, Any]) -> dict[str, Any]:
    # An action's number is only its place in this event's list, so a name is used where there is one.
    actions = enumerate(event["c"].get("_multi", ()), 1)
    names = {number: action.get("_tag") or action.get("i", {}).get("id") for number, action in actions}
    ranked = [str(names.get(number) or number) for number in event["a"]]
    features: dict[str, dict[str, Any]] = {"context": {}, "numbers": {}}
    for path, value in _leaves(event["c"]):
        kind = features["context" if isinstance(value, str | bool) else "numbers"]
        kind[".".join(path) if path[-1] in kind else path[-1]] = value
    cost = event.get("_label_cost")
    return {
        "request_id": event.get("EventId"),
        "time": event.get("Timestamp"),
        "ad_id": ranked[0],
        "propensity": event.get("_label_probability", event["p"][0]),
        "click": None if cost is None else 0.0 - cost,
        "candidates": sorted(ranked),
        **features,
    }


def translate(records: Iterator[Record], notes: Counter[str]) -> Iterator[Record]:
    """Yield DSJSON events as a log's rows. The records of any other file pass unchanged."""
    head = list(islice(records, 100))
    if not any(record.fields.keys() >= _DSJSON_KEYS for record in head):
        yield from chain(head, records)
        return
    for event in chain(head, records):
        if "c" not in event.fields or event.fields.get("_skipLearn"):
            notes["Lines left out, as they are not decisions or are marked _skipLearn: {}."] += 1
            continue
        try:
            yield event._replace(fields=_row(event.fields))
        except (KeyError, IndexError, TypeError, AttributeError):
            raise InvalidInput(f"{event.unit} {event.number} is not a DSJSON decision with one action.") from None
