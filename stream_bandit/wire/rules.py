"""A decision's campaign, price and held-back ads, between its record and the engine's choices."""

import numpy as np
import pyarrow as pa

from stream_bandit.columns.hashing import keys_of, mix
from stream_bandit.columns.kernel import Array
from stream_bandit.columns.key_index import group_equal
from stream_bandit.engine.batches import Choices
from stream_bandit.engine.rules.terms import Terms

_TERMS = {"campaign_id": pa.string(), "pricing": pa.string(), "bid_micros": pa.int64()}


def rule_columns(choices: Choices, terms: Terms) -> dict[str, pa.Array]:
    """For `decision_records`. Empty where no ad has rules."""
    if not len(choices.terms):
        return {}
    described, entries = terms.describe(choices.terms, len(choices.terms))
    columns = {name: pa.array(values, _TERMS[name]).take(entries) for name, values in described.items()}
    return {**columns, "held_back": pa.array(choices.held_back, pa.string())}


def terms_of(decisions: pa.RecordBatch, terms: Terms) -> Array:
    """The number of each decision's terms."""
    bids = decisions["bid_micros"].fill_null(0).to_numpy().view(np.uint64)
    entries, first = group_equal(mix(mix(bids) + keys_of(decisions["pricing"])) ^ keys_of(decisions["campaign_id"]))
    distinct = decisions.select(list(_TERMS)).take(first).to_pylist()
    numbers: Array = terms.numbers_of([tuple(fields.values()) for fields in distinct])[entries]
    return numbers
