"""The spans of time that rollbacks have unlearned. They are evidence too, so that undoing one removes its span."""

import numpy as np

from stream_bandit.columns.kernel import Array
from stream_bandit.evidence.ledger import Ledger

_TALLY = "rollbacks"  # keyed by a span's end, and summing to its length


def add_span(ledger: Ledger, since: int, until: int) -> None:
    ledger.tally(_TALLY, 1).merge(np.array([until], np.uint64), np.array([[float(until - since)]]), shared=False)


def spans(ledger: Ledger) -> Array:
    """In order: since, until, since, until... They never overlap, since a rollback removes those after its target."""
    tally = ledger.tally(_TALLY, 1)
    ends, lengths = tally.keys.astype(np.int64), tally.sums[:, 0].astype(np.int64)
    return np.sort(np.concatenate([ends - lengths, ends])[np.tile(lengths > 0, 2)])
