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
    implies: "EventKind | None" = None  # That kind is recorded too, and billed, if it was never reported.
    # Whether the totals count each event as accepted, duplicate, late or mismatched. Workers then check its receipt,
    # so that an event which Kafka delivers again is not counted again.
    has_totals: bool = False
    is_filtered: bool = False  # Whether the click filter judges it. An invalid one has no outcome.


RENDER = EventKind("render", RENDERED, OutcomeKind.SHOWN)
CLICK = EventKind("click", CLICKED, OutcomeKind.CLICKED, implies=RENDER, has_totals=True, is_filtered=True)
EVENT_KINDS = (RENDER, CLICK)  # Each stands after the kind that it implies.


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
    is_correction: bool = False  # See `OutcomeSink.takes_corrections`.

    def column(self, name: str) -> Array:
        values: Array = self.impressions[name][self.rows]
        return values

    def where(self, mask: Array) -> "Outcomes":
        exposure, event_time = (None if values is None else values[mask] for values in (self.exposure, self.event_time))
        return self._replace(rows=self.rows[mask], exposure=exposure, event_time=event_time)


class OutcomeSink(Protocol):
    kinds: ClassVar[tuple[OutcomeKind, ...]]  # The kinds of outcome that it reads.
    # When an outage of the click tracker is found, the join takes back the outcomes of its impressions, and gives them
    # again if it was mistaken. It also takes back an impression that has an invalid click. A sink that learns wants
    # these corrections. A sink that counts or bills does not.
    takes_corrections: ClassVar[bool]

    def apply(self, outcomes: Outcomes) -> None:
        """Take in some outcomes. Apart from corrections, a sink is given each outcome of its kinds exactly once."""
