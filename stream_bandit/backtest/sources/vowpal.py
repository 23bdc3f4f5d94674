"""Vowpal Wabbit's contextual bandit logs, in DSJSON or in its text format, as the rows of an ordinary log."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from stream_bandit import limits
from stream_bandit.columns.hashing import key_of
from stream_bandit.errors import InvalidInput
from stream_bandit.tables import Record, lines_of, open_text

_DSJSON_KEYS = {"a", "c", "p"}  # These hold the ranked actions, the context and the probabilities.
_HEAD_RECORDS = 10_000  # So many decisions show which costs a log uses.
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_LABEL = re.compile(rf"([^\s:|,]+):({_NUMBER}):({_NUMBER})")
_OTHER_TEXT_FORMATS = {
    "conditional contextual bandit (ccb)": r"ccb (shared|action|slot)\b",
    "slates": r"slates (shared|action|slot)\b",
    "continuous action (cats)": rf"ca {_NUMBER}:",
    "cost-sensitive (csoaa)": rf"(\d+:{_NUMBER}\s+)+(\S*\|)",
    "supervised": rf"{_NUMBER}(\s+{_NUMBER}){{0,2}}\s+('\S*\s*)?\|[^|]*[a-zA-Z:]",
}
_OTHER_JSON_FORMATS = {
    "_slots": "conditional contextual bandit (ccb) or slates",
    "_outcomes": "conditional contextual bandit (ccb) or slates",
    "_label_ca": "continuous action (cats)",
    "_multi": "plain JSON (--json)",
    "_label": "plain JSON (--json)",
}
_BINARY_FORMATS = {".fb": "FlatBuffers", ".cache": "cache"}


def _unread(name: str) -> InvalidInput:
    return InvalidInput(
        f"this is Vowpal Wabbit's {name} format, which cannot be read. Its contextual bandit logs can: "
        "DSJSON, or text with action:cost:probability labels."
    )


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


def _dsjson_row(event: dict[str, Any]) -> dict[str, Any]:
    # An action's number is only its place in this event's list, so a name is used where there is one.
    actions = enumerate(event["c"].get("_multi", ()), 1)
    names = {number: action.get("_tag") or action.get("i", {}).get("id") for number, action in actions}
    ranked = [str(names.get(number) or number) for number in event["a"]]
    features: dict[str, dict[str, Any]] = {"context": {}, "numbers": {}}
    for path, value in _leaves(event["c"]):
        kind = features["context" if isinstance(value, str | bool) else "numbers"]
        kind[".".join(path) if path[-1] in kind else path[-1]] = value
    return {
        "request_id": event.get("EventId"),
        "time": event.get("Timestamp"),
        "ad_id": ranked[0],
        "propensity": event.get("_label_probability", event["p"][0]),
        "click": event.get("_label_cost"),
        "pdrop": event.get("pdrop"),
        "candidates": sorted(ranked),
        **features,
    }


def _with_clicks(rows: Iterator[Record], notes: Counter[str]) -> Iterator[Record]:
    """Turn the cost that each row holds as its `click` into a click. The lower of two costs is the click."""
    head = list(islice(rows, _HEAD_RECORDS))
    costs = [row.fields["click"] for row in head]
    clicks = {-1: 1, 1: 0} if 1 in costs and -1 in costs else {0: 1, 1: 0} if 1 in costs else {-1: 1, 0: 0}
    for row in chain(head, rows):
        if (cost := row.fields["click"]) not in list(clicks):
            raise InvalidInput(
                f"{row.unit} {row.number} has the cost {cost}. A log must have one cost for a click and a higher one "
                "for none: -1 and 0, 0 and 1, or -1 and 1."
            )
        row.fields["click"] = clicks[cost]
        notes["Costs of 0 that were read as clicks, since the other cost is 1: {}."] += cost == 0 and clicks[cost]
        yield row


def translate(records: Iterator[Record], notes: Counter[str]) -> Iterator[Record]:
    """Yield DSJSON events as a log's rows. The records of any other file pass unchanged."""
    head = list(islice(records, 100))
    for record in head:
        context = record.fields.get("c")
        keys = {*record.fields, *(context.keys() & {"_slots"} if isinstance(context, dict) else ())}
        if name := next((name for key, name in _OTHER_JSON_FORMATS.items() if key in keys), None):
            raise _unread(name)
    if not any(record.fields.keys() >= _DSJSON_KEYS for record in head):
        yield from chain(head, records)
    else:
        yield from _with_clicks(_dsjson_rows(chain(head, records), notes), notes)


def _dsjson_rows(events: Iterable[Record], notes: Counter[str]) -> Iterator[Record]:
    for event in events:
        if "c" not in event.fields or event.fields.get("_skipLearn"):
            notes["Lines left out, as they are not decisions or are marked _skipLearn: {}."] += 1
            continue
        try:
            yield event._replace(fields=_dsjson_row(event.fields))
        except (KeyError, IndexError, TypeError, AttributeError):
            raise InvalidInput(f"{event.unit} {event.number} is not a DSJSON decision with one action.") from None


def is_text_format(path: Path) -> bool:
    """Whether a file is a contextual bandit log in the text format. The other text formats are refused by name."""
    with pa.input_stream(path) as stream:
        head = stream.read(65_536)
    if b"\0" in head:
        if path.suffix in _BINARY_FORMATS:
            raise _unread(_BINARY_FORMATS[path.suffix])
        return False
    lines = [line.strip() for line in head.decode("utf-8-sig", "replace").splitlines() if line.strip()][:1000]
    if not lines or "|" not in lines[0] or lines[0].startswith(("{", "[")):
        return False
    for name, pattern in _OTHER_TEXT_FORMATS.items():
        if re.match(pattern, lines[0]):
            raise _unread(name)
    if lines[0].startswith(("shared ", "shared|", "|")) or _LABEL.search(lines[0].partition("|")[0]):
        return any(_LABEL.search(line.partition("|")[0]) and "," not in line.partition("|")[0] for line in lines)
    return False


def _text_features(text: str) -> dict[str, dict[str, Any]]:
    """Return a line's features: name=value is text, name:value is a number, and a lone word is a tag."""
    found: dict[str, dict[str, Any]] = {"context": {}, "numbers": {}, "tags": {}}
    for section in text.split("|"):
        words = section.split()
        space = words.pop(0).partition(":")[0] if words and not section[0].isspace() else "words"
        for word in words:
            feature, colon, number = word.partition(":")
            name, equals, value = feature.partition("=")
            if equals or colon:
                kind = found["context" if equals else "numbers"]
                kind[f"{space}.{name}" if name in kind else name] = value if equals else number
            else:
                found["tags"].setdefault(space, []).append(word)
    return found


def _action_id(text: str) -> str:
    """Return an action's id. Its place may change from one example to the next, so it is known by its features."""
    words = [word for section in text.split("|") for word in section.split()[not section[:1].isspace() :]]
    named = [word.partition("=")[2] for word in words if re.match(r"(\w+_)?id=|(ad|action|article|item)=", word)]
    whole = named[0] if named else " ".join(words or text.split())
    return whole if len(whole) <= 60 else f"{whole[:40]}~{key_of(whole):016x}"


def _examples(lines: Iterable[tuple[int, str]], multiline: bool) -> Iterator[list[tuple[int, str]]]:
    """Yield each example's numbered lines. In a multiline log, a blank line ends an example."""
    example: list[tuple[int, str]] = []
    for number, line in lines:
        if example and (not multiline or number > example[-1][0] + 1):
            yield example
            example = []
        example.append((number, line.strip()))
        if len(example) > limits.MAX_CANDIDATES + 1:
            raise InvalidInput(f"line {number}: an example has more than {limits.MAX_CANDIDATES:,} actions.")
    yield from filter(None, [example])


def _text_rows(lines: Iterator[tuple[int, str]], notes: Counter[str]) -> Iterator[Record]:
    head = list(islice(lines, 1000))
    # With a line for each action, most lines have no label. With one line an example, labels name several actions.
    labels = [_LABEL.search(line.partition("|")[0]) for _, line in head]
    has_blank_lines = head[-1][0] - head[0][0] >= len(head)
    multiline = head[0][1].startswith("shared") or (has_blank_lines and 2 * labels.count(None) >= len(labels))
    for example in _examples(chain(head, lines), multiline):
        parts = [line.partition("|") for _, line in example]
        features = parts[0][2] if not multiline else parts.pop(0)[2] if parts[0][0].startswith("shared") else ""
        labelled = [(at, label) for at, part in enumerate(parts) for label in _LABEL.finditer(part[0])]
        if not labelled and all("|" in line for _, line in example):
            notes["Examples left out, as they have no label: {}."] += 1
            continue
        if len(labelled) != 1:
            raise InvalidInput(f"line {example[0][0]} is not an example with one action:cost:probability label.")
        [(chosen, label)] = labelled
        row: dict[str, Any]
        if multiline:
            ids = [_action_id(part[2]) or str(at) for at, part in enumerate(parts)]
            if len(set(ids)) < len(ids):
                raise InvalidInput(f"line {example[0][0]}: two actions have the same features. Give each an id.")
            row = {"ad_id": ids[chosen], "candidates": sorted(ids)}
        else:
            # Numbers beside the label list the actions that were allowed.
            allowed = [word for word in parts[0][0].rpartition(" ")[0].split() if word.isdigit()]
            row = {"ad_id": label[1], "candidates": sorted([label[1], *allowed]) if allowed else None}
        row |= {"click": float(label[2]), "propensity": label[3], **_text_features(features)}
        yield Record("line", example[0][0], row)


def read_text(path: Path, notes: Counter[str]) -> Iterator[Record]:
    """Yield the rows of a log in the text format, with one line an example (--cb) or one an action (--cb_adf)."""
    with open_text(path) as text:
        yield from _with_clicks(_text_rows(lines_of(text), notes), notes)
