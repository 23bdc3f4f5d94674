"""Reads a file's columns as flags, numbers, ids or prices, however the file spelled them."""

import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stream_bandit.columns.kernel import Array
from stream_bandit.engine import AMBIGUOUS_AMOUNT
from stream_bandit.tables import Chunk, damage_to, refuse_damaged_ids

FLAGS = dict.fromkeys(["1", "1.0", "1,0", "true", "t", "yes", "y"], True)
FLAGS |= dict.fromkeys(["0", "0.0", "0,0", "false", "f", "no", "n"], False)
FLAG_HELP = "and must be 0, 1, true or false."
_MOST_MICROS = 9e15
_MOST_COUNT = 1e12
# A lone comma or point may mark decimals. Another group, or decimals after it, shows that it marks thousands.
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(?P<mark>[,.'\s])\d{3}(?P<more>((?P=mark)\d{3})*((?!(?P=mark))[.,]\d+)?)")
_LIST_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s,'"]+)""")


def is_null(column: pa.Array) -> Array:
    mask: Array = column.is_null().to_numpy(zero_copy_only=False)
    return mask


def is_list(column: pa.Array) -> bool:
    return isinstance(column, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray) and not is_map(column)


def is_map(column: pa.Array) -> bool:
    return isinstance(column, pa.MapArray)


def alone(chunk: Chunk, column: pa.Array, name: str) -> Chunk:
    """Return a chunk of one column that was derived from `chunk`, so that its errors name the same rows."""
    return Chunk(pa.record_batch({name: column}), chunk.numbers, chunk.unit)


def ids(chunk: Chunk, name: str) -> pa.Array:
    """Return a column of ids as text."""
    refuse_damaged_ids(chunk, name)
    return chunk.text(name)


def flags(chunk: Chunk, name: str) -> pa.Array:
    """Return a column as booleans, with null for an empty cell."""
    column = chunk.columns[name]
    if pa.types.is_boolean(column.type):
        return column
    if pa.types.is_integer(column.type) and set(pc.min_max(column).as_py().values()) <= {0, 1}:
        return column.cast(pa.bool_())
    return chunk.parse_each(name, lambda cell: FLAGS[cell.lower()], pa.bool_(), FLAG_HELP)


def _number(cell: str) -> float:
    if grouped := _GROUPED.fullmatch(cell):
        cell = cell.replace(grouped["mark"], "") if grouped["more"] or grouped["mark"] not in ",." else cell
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", cell):
        raise ValueError("the comma may mark decimals or thousands")
    return float(cell.removesuffix("%").replace(",", ".")) / (100 if cell.endswith("%") else 1)


def numbers(chunk: Chunk, name: str) -> Array:
    """Return a column as floats, with NaN for an empty cell."""
    try:
        values = chunk.columns.get(name, pa.nulls(len(chunk))).cast(pa.float64())
    except pa.ArrowException:
        values = chunk.parse_each(name, _number, pa.float64(), "which is not a plain number such as 1234.5.")
    result: Array = values.to_numpy(zero_copy_only=False)
    return result


def _count(cell: str) -> float:
    # A count has no decimals, so 12,000 is not in doubt. 12.000 is how some programs write 12.
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3}|\.(?!000)\d{3})", cell):
        return float(re.sub("[,.]", "", cell))
    if re.match(AMBIGUOUS_AMOUNT, cell) or not (count := _number(cell)).is_integer() or not 0 <= count <= _MOST_COUNT:
        raise ValueError("this is not a count, or may have lost digits")
    return count


def counts(chunk: Chunk, name: str) -> Array:
    """Return a column of whole numbers as floats, with 0 for an empty cell."""
    values = chunk.parse_each(name, _count, pa.float64(), "and must be a count in plain digits.")
    return np.asarray(values.fill_null(0).to_numpy())


def _is_ambiguous(chunk: Chunk, name: str) -> Array:
    """Return which cells could be more than one whole number, such as 400.000."""
    found = pc.match_substring_regex(chunk.text(name), AMBIGUOUS_AMOUNT).fill_null(False)
    return np.asarray(found.to_numpy(zero_copy_only=False))


def _listed_ids(cell: str) -> list[str]:
    """Split a list as JSON, Python, NumPy or Postgres writes it, or as ids with separators between them."""
    if cell[0] + cell[-1] not in ("[]", "()", "{}"):
        items = re.split("[|,;]", cell)
    elif "..." in re.split(r"[\s,]+", cell):
        raise ValueError("the list was shortened when it was printed")
    else:
        try:
            items = [str(item) for item in json.loads(cell) if item is not None]
        except (ValueError, RecursionError):
            inner = re.sub(r"np\.\w+\(([^()]*)\)", r"\1", cell[1:-1])
            is_spaced = "," not in inner or "'" in inner or '"' in inner
            items = list(map("".join, _LIST_ITEM.findall(inner))) if is_spaced else inner.split(",")
    if cell.startswith("[") != cell.endswith("]") or any(map(damage_to, items)):
        raise ValueError("the list is cut off, or holds a damaged id")
    return [item.strip() for item in items if item.strip()]


def id_lists(chunk: Chunk, name: str) -> pa.Array:
    """Return a column as lists of ids. A blank id is left out."""
    kind, column = pa.list_(pa.string()), chunk.columns.get(name, pa.nulls(len(chunk)))
    if column.null_count == len(column):
        return pa.nulls(len(chunk), kind)
    if not is_list(column):
        return chunk.parse_each(name, _listed_ids, kind, 'which is not a list such as a|b or ["a", "b"].')
    lists = column.cast(kind)
    items = lists.flatten()
    kept = pc.not_equal(pc.utf8_trim_whitespace(items), "").fill_null(False)
    if not kept.false_count:
        return lists
    rows = pc.list_parent_indices(lists).filter(kept).to_numpy()
    offsets = np.append(0, np.bincount(rows, minlength=len(lists)).cumsum()).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, items.filter(kept), kind, mask=lists.is_null())


def read_prices(chunk: Chunk, pricing_name: str, bid_name: str) -> dict[str, pa.Array]:
    """Return the `pricing` and `bid_micros` columns. Both are null in a row with no bid."""
    if bid_name not in chunk.columns:
        return {"pricing": pa.nulls(len(chunk), pa.string()), "bid_micros": pa.nulls(len(chunk), pa.int64())}
    bids = np.nan_to_num(numbers(chunk, bid_name))
    unusable = (bids < 0) | (bids > _MOST_MICROS) | (bids != bids.round())
    unusable |= _is_ambiguous(chunk, bid_name)
    chunk.refuse(bid_name, unusable, "and must be whole micros in plain digits: 400000 for a price of 0.40.")
    pricing = pc.utf8_lower(pc.utf8_trim_whitespace(chunk.text(pricing_name)))
    known = pc.is_in(pricing, pa.array(["cpc", "cpm"])).to_numpy(zero_copy_only=False)
    chunk.refuse(pricing_name, (bids > 0) & ~known, "and must be cpc or cpm in a row that has a bid.")
    return {
        "pricing": pc.if_else(bids > 0, pricing, None),
        "bid_micros": pa.array(bids.astype(np.int64), mask=bids == 0),
    }
