"""What the messages of the catalog topic mean. Workers, commands and backtests all read them this way."""

from typing import NamedTuple

from stream_bandit.engine import Ad, parse_ad
from stream_bandit.errors import InvalidInput
from stream_bandit.kafka.broker import Messages
from stream_bandit.wire import Codec, to_dicts


class Change(NamedTuple):
    offset: int
    ad_id: str
    ad: Ad | None  # None removes the ad


def changes_in(messages: Messages, codec: Codec) -> tuple[dict[int, Change], list[tuple[int, str]]]:
    """The changes by row, in order; and the rows that cannot be used, with their causes."""
    decoded = codec.decode("ad", messages.values)
    records = dict(zip(decoded.rows.tolist(), to_dicts(decoded.records), strict=True))
    changes, rejected = {}, list(decoded.rejected)
    for row, (value, offset) in enumerate(zip(messages.values, messages.offsets.tolist(), strict=True)):
        try:
            if value is None:
                changes[row] = Change(offset, _removed_id(messages.key(row)), None)
            elif row in records:
                ad = parse_ad(records[row])
                changes[row] = Change(offset, ad.ad_id, ad)
        except InvalidInput as error:
            rejected.append((row, str(error)))
    return changes, rejected


def _removed_id(key: bytes | None) -> str:
    try:
        return parse_ad({"ad_id": key or ""}).ad_id
    except InvalidInput as error:
        raise InvalidInput(f"a tombstone's key must be the ad's id as UTF-8 ({error})") from None
