"""A decision's campaign, price and held-back ads, between its record and the engine's choices."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stream_bandit.columns.hashing import keys_of, mix
from stream_bandit.columns.kernel import Array
from stream_bandit.columns.key_index import group_equal
from stream_bandit.engine.batches import Choices
from stream_bandit.engine.rules.terms import Terms
from stream_bandit.errors import InvalidInput

_TERMS = {"campaign_id": pa.string(), "pricing": pa.string(), "bid_micros": pa.int64()}


def rule_columns(choices: Choices, terms: Terms) -> dict[str, pa.Array]:
    """For `decision_records`. Empty where no ad has rules."""
    if not len(choices.terms):
        return {}
    rows, width = choices.held_back.shape
    described, entries = terms.describe(choices.terms, rows)
    holds_any = choices.held_back.any(axis=1)
    offsets = pa.py_buffer((np.append(0, np.cumsum(holds_any)) * 2 * width).astype(np.int32))
    digits = pa.py_buffer(choices.held_back[holds_any].tobytes().hex().encode())
    columns = {name: pa.array(values, _TERMS[name]).take(entries) for name, values in described.items()}
    return {**columns, "held_back": pa.StringArray.from_buffers(rows, offsets, digits)}


def terms_of(decisions: pa.RecordBatch, terms: Terms) -> Array:
    """The number of each decision's terms."""
    bids = decisions["bid_micros"].fill_null(0).to_numpy().view(np.uint64)
    entries, first = group_equal(mix(mix(bids) + keys_of(decisions["pricing"])) ^ keys_of(decisions["campaign_id"]))
    distinct = decisions.select(list(_TERMS)).take(first).to_pylist()
    numbers: Array = np.array([terms.number(**fields) for fields in distinct], np.uint32)[entries]
    return numbers


def held_back_of(column: pa.Array, width: int) -> Array:
    """A row of `width` bytes for each decision. Digits that a record lacks hold nothing back."""
    digits = pc.utf8_slice_codeunits(pc.utf8_rpad(column, 2 * width, "0"), 0, 2 * width)
    try:
        return np.frombuffer(bytes.fromhex("".join(digits.to_pylist())), np.uint8).reshape(len(column), width)
    except ValueError:
        raise InvalidInput("A decision's held_back is not hexadecimal.") from None
