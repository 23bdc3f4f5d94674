"""Lists earlier states of what was learned, and rolls back to one of them.

Evidence is a sum, so a rollback is one more change in the log: the earlier state minus the present one. Workers apply
it like any other worker's change. Offsets, counts and spend are not rolled back.
"""

from dataclasses import dataclass

import numpy as np
import sqlalchemy as sa

from stream_bandit.columns.bundle import unpack
from stream_bandit.columns.kernel import Arrays
from stream_bandit.errors import InvalidInput, StreamBanditError
from stream_bandit.evidence import Ledger
from stream_bandit.evidence.ledger import is_bookkeeping
from stream_bandit.store.archive import Archive
from stream_bandit.store.evidence_log import ARCHIVE, ROLLBACK, EvidenceLog, LogEntry
from stream_bandit.store.tables import evidence, rows_of


@dataclass(frozen=True)
class RetainedState:
    """The evidence as it was after change number `seq`."""

    seq: int
    time: int
    is_base: bool
    before_rollback: bool


@dataclass(frozen=True)
class Rollback:
    target: RetainedState
    latest: LogEntry  # The change that `present` runs through.
    present: Arrays
    change: Arrays


class History:
    def __init__(self, connection: sa.Connection, deployment: str) -> None:
        self._connection, self._log = connection, EvidenceLog(connection, deployment)
        self._archive = Archive(connection, deployment)
        self._ours = rows_of(deployment, evidence)
        self._changes = self._ours & ~evidence.c.is_base

    def states(self) -> list[RetainedState]:
        """Return the retained states, oldest first: the bases, and every recent change."""
        query = sa.select(*evidence.c["seq", "created_at", "is_base", "token"]).where(self._ours)
        rows = self._connection.execute(query.order_by(evidence.c.seq, evidence.c.is_base))
        return [RetainedState(seq, time, is_base, is_base and token == ROLLBACK) for seq, time, is_base, token in rows]

    def plan(self, to_ms: int, now_ms: int) -> Rollback:
        """Work out the change that leads back to the last state retained from that time or before."""
        states, latest = self.states(), self._log.latest()
        # Workers' clocks differ a little, so a change may bear an earlier time than the one before it.
        first_later = min((state.seq for state in states if state.time > to_ms), default=latest + 1)
        earlier = [state for state in states if state.time <= to_ms and (state.seq < first_later or state.is_base)]
        if not earlier:
            raise InvalidInput("No state is retained from that time or before. See `stream-bandit rollback --list`.")
        if (target := earlier[-1]).seq == latest:
            raise InvalidInput("Nothing has been learned since that time, so there is nothing to roll back.")
        everything, change = self._log.through(latest), Ledger()
        present = everything.total().save()
        if target.is_base:
            then = self._log.through(target.seq).total()
            then.ads.keep(np.flatnonzero(~self._archive.holds(then.ads.keys)))  # Ads freed since then stay freed.
            then.drop_freed()
            change.merge(_learned(then.save(), 1))
            change.merge(_learned(present, -1))
        else:
            later = sa.select(evidence.c.data).where(self._changes, evidence.c.seq > target.seq)
            for data in self._connection.scalars(later.where(evidence.c.token != ARCHIVE)):
                change.merge(_learned(unpack(data)[0], -1))
        change.add_rollback(target.time, now_ms)
        return Rollback(target, everything.latest, present, change.save())

    def apply(self, rollback: Rollback, now_ms: int) -> None:
        """Append the rollback, and keep the present state so that it can be undone. The caller holds the lock."""
        self._log.require(rollback.latest)
        since = sa.select(evidence.c.seq).where(self._changes, evidence.c.seq > rollback.latest.seq)
        if self._connection.scalar(since.where(evidence.c.token == ROLLBACK)):
            raise StreamBanditError("Another rollback has just been made. Look at `stream-bandit status` first.")
        self._log.pin(rollback.latest.seq, now_ms, rollback.present)
        self._log.append(ROLLBACK, now_ms + 1, rollback.change)


def _learned(contents: Arrays, sign: int) -> Arrays:
    """Return only what was learned, without counts and spend, and with its sums multiplied by `sign`."""
    return {
        path: array * sign if path.endswith("/sums") else array
        for path, array in contents.items()
        if not is_bookkeeping(path)
    }
