"""Converts between decoded records and the batches that the engine takes and returns."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stream_bandit import limits
from stream_bandit.columns.hashing import keys_of, mix
from stream_bandit.columns.kernel import Array
from stream_bandit.columns.key_index import group_equal
from stream_bandit.engine import REASON_NAMES, DecisionRows, Events, Offer, Requests, events_from, requests_from
from stream_bandit.wire.avro.schemas import own_schema

_EARLIEST_MS = 10**11  # This is 1973 as milliseconds, and the year 5138 as seconds.
_MILLIS = pa.timestamp("ms")


def requests_of(records: pa.RecordBatch) -> Requests:
    """Return the engine's batch for request records, or for the requests that decision records repeat."""
    names = own_schema("request").fields.keys() - {"reply_partition"}  # Only the worker uses that field.
    columns = {name: records.column(name) for name in names}
    # Leaving out the maps that no request uses saves converting them, which a small batch would notice.
    return requests_from(**{name: c for name, c in columns.items() if type(c) is not pa.MapArray or len(c.values)})


def events_of(records: pa.RecordBatch) -> Events:
    """Return the engine's batch for click or render records, which have the same fields."""
    return events_from(**{name: records.column(name) for name in own_schema("click").fields})


def logged_decisions(records: pa.RecordBatch) -> DecisionRows:
    """Return the answers that decision records hold, for `Core.replay`."""
    reasons = pc.index_in(records["reason"], pa.array(REASON_NAMES)).fill_null(0).to_numpy().astype(np.int8)
    bids = records["bid_micros"].fill_null(0).to_numpy().view(np.uint64)
    owners = mix(keys_of(records["advertiser_id"])) ^ keys_of(records["campaign_id"])
    price, first = group_equal(mix(mix(bids) + keys_of(records["pricing"])) ^ owners)
    offers = [Offer(**fields) for fields in records.select(Offer._fields).take(first).to_pylist()]
    decisions = DecisionRows.logged(records["ad_id"], records["propensity"].to_numpy(), reasons)
    return decisions._replace(offers=offers, price=price)


def answer_columns(decisions: DecisionRows) -> dict[str, Any]:
    """Return the fields of decision records that the engine decides, for `decision_records`."""
    columns = {"ad_id": decisions.ad_id, "propensity": decisions.propensity, "reason": REASON_NAMES[decisions.reason]}
    if len(decisions.price):
        offers, places = decisions.distinct_offers()
        for name, values in zip(Offer._fields, zip(*offers, strict=True), strict=True):
            columns[name] = pa.array(values, own_schema("decision").arrow_types[name]).take(places)
    return {**columns, "held_back": decisions.held_back} if len(decisions.held_back) else columns


def decision_records(request_records: pa.RecordBatch, **columns: Any) -> pa.RecordBatch:
    """Return decision records, made of the requests' own columns and the given ones.

    Each is a NumPy or Arrow array, or one value for all rows. A field that has a default may be left out.
    """
    own, arrays, rows = own_schema("decision"), [], len(request_records)
    repeated = dict(zip(own_schema("request").fields, request_records.columns, strict=True))
    for name, kind in own.arrow_types.items():
        if name in repeated:
            arrays.append(repeated[name])
            continue
        value = columns[name] if name in columns else own.fields[name]["default"]
        if isinstance(value, pa.Array):
            arrays.append(value if value.type == kind else value.cast(kind))
        elif isinstance(value, (np.ndarray, list)):
            arrays.append(pa.array(value, kind))
        else:
            arrays.append(pa.repeat(_scalar(name, value), rows))
    return pa.RecordBatch.from_arrays(arrays, schema=own.arrow)


@lru_cache(maxsize=64)
def _scalar(name: str, value: Any) -> pa.Scalar:
    """Return a cached scalar, since most of a decision's fields are the same from one batch to the next."""
    return pa.scalar(value, own_schema("decision").arrow_types[name])


def to_dicts(records: pa.RecordBatch) -> list[dict[str, Any]]:
    """Return a dict for each record, with times as epoch milliseconds and maps as dicts."""
    columns = [column.view(pa.int64()) if column.type == _MILLIS else column for column in records.columns]
    dicts: list[dict[str, Any]] = pa.RecordBatch.from_arrays(columns, records.schema.names).to_pylist()
    for name in (field.name for field in records.schema if pa.types.is_map(field.type)):
        for record in dicts:
            record[name] = None if record[name] is None else dict(record[name])
    return dicts


def time_faults(records: pa.RecordBatch, now_ms: int) -> Iterator[tuple[Array, str]]:
    """Yield masks of the rows whose times cannot be right, each with its cause."""
    names = records.column_names
    if "time" in names:
        times = records.column("time").to_numpy().view(np.int64)
        yield times < _EARLIEST_MS, "time is before 1973: it must be in milliseconds, not seconds"
        yield times > now_ms + limits.MAX_AHEAD_MS, "time is more than a day in the future: it must be in milliseconds"
    if "expires_at" in names and (expiry := records.column("expires_at")).null_count < len(records):
        expiries = expiry.view(pa.int64()).fill_null(_EARLIEST_MS).to_numpy()
        yield expiries < _EARLIEST_MS, "expires_at is before 1973: it must be in milliseconds, not seconds"
