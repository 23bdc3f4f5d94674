"""Notices requests that are not keyed by user_id. A shard can cap only the users whose requests all come to it."""

import numpy as np
import pyarrow as pa
import structlog

from stream_bandit.columns.hashing import MISSING
from stream_bandit.columns.kernel import Array
from stream_bandit.service.broker import Messages

log = structlog.get_logger()

_SAMPLE = 4  # requests of each batch
_WARN_EVERY_MS = 60_000


class KeyCheck:
    def __init__(self, topic: str) -> None:
        self._topic = topic
        self._warned_at: int | None = None

    def count_unkeyed(self, messages: Messages, rows: Array, users: Array, user_ids: pa.Array, now: int) -> int:
        """How many of a sample are keyed by something else. `rows` are the requests' places among the messages."""
        known = np.flatnonzero(users != MISSING)
        sample = known[:: max(1, len(known) // _SAMPLE)].tolist()
        # The id at the end is enough: a key serializer may put a header before it.
        unkeyed = sum(not (messages.key(int(rows[at])) or b"").endswith(user_ids[at].as_py().encode()) for at in sample)
        if unkeyed and (self._warned_at is None or now - self._warned_at >= _WARN_EVERY_MS):
            self._warned_at = now
            cause = "Frequency caps hold only within a partition. Key each request that has a user_id by that id."
            log.warning("requests_not_keyed_by_user", topic=self._topic, cause=cause)
        return unkeyed
