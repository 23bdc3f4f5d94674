"""The kinds of event that the join takes in, and the outcomes that it gives out.

A new kind of event needs a flag, an OutcomeKind, and an entry in EVENT_KINDS. The join then matches it, holds it while
its request is unknown, drops repeats and saves it. What its outcome means is for each OutcomeSink to say.
"""

from dataclasses import dataclass
from enum import IntEnum, auto
from typing import ClassVar, NamedTuple, Protocol

from stream_bandit.columns.kernel import Array
from stream_bandit.engine.join.impressions import CLICKED, RENDERED, OpenImpressions


class OutcomeKind(IntEnum):
    DECIDED = auto()  # An ad was chosen for a slot.
    SHOWN = auto()  # It was displayed: at once, or at its render if renders are on.
    CLICKED = auto()
    AGED = auto()  # More of its clicks would have arrived by now, so its exposure has changed.
    LAPSED = auto()  # It has stopped waiting for a render that never came.


@dataclass(frozen=True, eq=False)
class EventKind:
    """Something that happens to an impression at most once, within the window after its request."""

    name: str
    flag: int  # The impression gains this flag, which is how a repeat is recognised.
    outcome: OutcomeKind
    follows: "EventKind | None" = None  # This event proves that one, even if that one was never reported.
    is_counted: bool = False  # Whether the totals count each delivery as accepted, duplicate, late or mismatched.


RENDER = EventKind("render", RENDERED, OutcomeKind.SHOWN)
CLICK = EventKind("click", CLICKED, OutcomeKind.CLICKED, follows=RENDER, is_counted=True)
EVENT_KINDS = (RENDER, CLICK)  # Each stands after the kind that it follows.


class Outcomes(NamedTuple):
    """Things of one kind that happened to open impressions, a row each.

    `column` reads the impressions' own columns, such as time, ad, slot and price. Rows are valid until the join
    next settles.
    """

    kind: OutcomeKind
    impressions: OpenImpressions
    rows: Array
    sign: int = 1  # -1 takes back the same outcomes.
    exposure: Array | None = None  # For AGED, the change. For SHOWN, what it already has, or None for none.
    event_time: Array | None = None  # When each event happened, by its own clock.
    # A correction restates earlier outcomes that have entered or left a gap in learning. Billing ignores it.
    is_correction: bool = False

    def column(self, name: str) -> Array:
        values: Array = self.impressions[name][self.rows]
        return values

    def where(self, mask: Array) -> "Outcomes":
        exposure, event_time = (None if values is None else values[mask] for values in (self.exposure, self.event_time))
        return self._replace(rows=self.rows[mask], exposure=exposure, event_time=event_time)


class OutcomeSink(Protocol):
    kinds: ClassVar[tuple[OutcomeKind, ...]]  # The kinds of outcome that it reads.

    def apply(self, outcomes: Outcomes) -> None:
        """Take in some outcomes. A sink is given each outcome of its kinds exactly once."""
