"""Prints what `ads load` changes. A long list is cut short, and a count for each field then covers all of it."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from stream_bandit.admin.ad_changes import AdChange, LoadPlan
from stream_bandit.admin.ad_file import FLIGHT_FIELDS
from stream_bandit.cli.output import counted, print_line
from stream_bandit.times import iso_time

_MOST_ADS = 50
_MOST_CHARACTERS = 120  # Of one value.


def field_text(name: str, value: Any) -> str:
    """Return a field's value as `ads list` and `ads load` show it."""
    return json.dumps(iso_time(value) if name in FLIGHT_FIELDS else value, ensure_ascii=False)


def plan_as_json(plan: LoadPlan) -> dict[str, Any]:
    """Return every change, in full."""
    return {
        "added": [change.new.record() for change in plan.added],
        "changed": [
            {
                "ad_id": change.new.ad_id,
                "fields": {name: {"old": old, "new": new} for name, (old, new) in change.fields().items()},
            }
            for change in plan.changed
        ],
        "unchanged": [change.new.ad_id for change in plan.unchanged],
    }


def print_plan(plan: LoadPlan) -> None:
    for change in plan.added[:_MOST_ADS]:
        fields = (f"{name}={_short(name, new)}" for name, (_, new) in sorted(change.fields().items()))
        print_line(f"added {change.new.ad_id}  {' '.join(fields)}".rstrip())
    if len(plan.added) > _MOST_ADS:
        print_line(f"added {len(plan.added) - _MOST_ADS:,} more. --json lists them all.")
    for change in plan.changed[:_MOST_ADS]:
        print_line(f"changed {change.new.ad_id}")
        for name, (old, new) in sorted(change.fields().items()):
            print_line(f"  {name}: {_difference(name, old, new)}")
    if len(plan.changed) > _MOST_ADS:
        print_line(f"changed {len(plan.changed) - _MOST_ADS:,} more. --json lists them all. In all:")
        for line in _counts_by_field(plan.changed):
            print_line(f"  {line}")


def _counts_by_field(changes: Sequence[AdChange]) -> Iterator[str]:
    counts = Counter(
        (name, "cleared" if new is None else "set" if old is None else "changed")
        for change in changes
        for name, (old, new) in change.fields().items()
    )
    return (f"{name}: {verb} in {counted(count, 'ad')}" for (name, verb), count in sorted(counts.items()))


def _difference(name: str, old: Any, new: Any) -> str:
    if isinstance(old, list) and isinstance(new, list) and len(field_text(name, old + new)) > _MOST_CHARACTERS:
        # Cutting two long lists short could hide where they differ.
        gained, lost = sorted(set(new) - set(old)), sorted(set(old) - set(new))
        return f"adds {len(gained):,} {_short(name, gained)}, drops {len(lost):,} {_short(name, lost)}"
    return f"{_short(name, old)} -> {_short(name, new)}"


def _short(name: str, value: Any) -> str:
    text = "(none)" if value is None else field_text(name, value)
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}..."
