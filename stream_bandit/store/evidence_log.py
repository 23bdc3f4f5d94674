"""Stores the deployment's evidence as a numbered log of changes.

Now and then the changes are summed into a base, so that a new reader needs only the last base and what follows it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import sqlalchemy as sa

from stream_bandit.columns.bundle import pack, unpack
from stream_bandit.columns.kernel import Arrays
from stream_bandit.engine import forget_past_periods
from stream_bandit.evidence import Ledger
from stream_bandit.store.database import Rewound, StoreUnavailable, upsert
from stream_bandit.store.tables import deployments, evidence, rows_of

CHANGES_PER_BASE = 64
ROLLBACK = "rollback"  # The token of a rollback's change, and of the base that undoes it.
WARM_START = "warm start"  # The token of a warm start's change.
ARCHIVE = "archive"  # The token of a change that frees long-removed ads, or brings them back.
OVERDELIVERY = "overdelivery"  # The token of a change that writes off what a checkpoint charged past a budget.
_MINUTE, _HOUR = 60_000, 3_600_000
# Each pair is an age, and the interval at which bases up to that age are kept.
_RETENTION = ((2 * _HOUR, 5 * _MINUTE), (24 * _HOUR, _HOUR), (7 * 24 * _HOUR, 12 * _HOUR))


class LogEntry(NamedTuple):
    """An entry in the evidence log. A rewound database uses numbers again, so the other fields identify it too."""

    seq: int = 0
    token: str = ""
    time: int = 0


@dataclass(frozen=True)
class EvidenceDelta:
    """Evidence that the reader has not seen, up to and including the entry `latest`."""

    latest: LogEntry
    parts: list[Arrays]
    complete: bool  # The parts sum to all the evidence there is, the reader's own included.
    model_changes: Sequence[LogEntry] = ()  # The rollbacks and warm starts among them.
    server: str = ""
    lease: Arrays | None = None  # Granted to the checkpoint that was saved.

    def total(self) -> Ledger:
        """Add the parts together."""
        ledger = Ledger()
        for part in self.parts:
            ledger.merge(part)
            ledger.prune()
        return ledger


class EvidenceLog:
    def __init__(self, connection: sa.Connection, deployment: str) -> None:
        self._connection, self._deployment = connection, deployment
        self._bases = rows_of(deployment, evidence) & evidence.c.is_base
        self._changes = rows_of(deployment, evidence) & ~evidence.c.is_base

    def latest(self) -> int:
        query = sa.select(deployments.c.evidence_seq).where(rows_of(self._deployment, deployments))
        return self._connection.scalar(query) or 0

    def append(self, token: str, time: int, change: Arrays) -> int:
        """Add a change and return its number. The caller holds the deployment's lock, so the numbers have no gaps."""
        seq = self.latest() + 1
        row = rows_of(self._deployment, deployments)
        self._connection.execute(deployments.update().where(row).values(evidence_seq=seq))
        self._insert(False, seq, token, time, change)
        return seq

    def entry(self, seq: int) -> LogEntry | None:
        """Return the entry with this number, unless it has been summed into a base and deleted."""
        if not seq:
            return LogEntry()
        return next(iter(self._find(evidence.c.seq == seq)), None)

    def lost(self, entries: Iterable[LogEntry]) -> list[LogEntry]:
        """Return those of these entries that are past the log's end, or whose numbers other entries have taken."""
        latest = self.latest()
        return [entry for entry in entries if entry.seq > latest or self.entry(entry.seq) not in (None, entry)]

    def require(self, entry: LogEntry) -> None:
        """Raise Rewound if the log has lost this entry."""
        if self.lost([entry]):
            raise Rewound(f"change number {entry.seq} of the evidence")

    def since(self, seen: LogEntry | None, own_token: str = "") -> EvidenceDelta:
        """Return other writers' changes after `seen`, or everything if that is None or too old to be checked."""
        latest = self.latest()
        if seen is not None:
            self.require(seen)
            if self.entry(seen.seq) and (parts := self._between(seen.seq, latest, own_token)) is not None:
                return self._delta(seen.seq, latest, parts, complete=False)
        return self.through(latest)

    def through(self, seq: int) -> EvidenceDelta:
        """Return all the evidence up to and including this number."""
        newest = sa.select(evidence.c.seq, evidence.c.data).where(self._bases, evidence.c.seq <= seq)
        base = self._connection.execute(newest.order_by(evidence.c.seq.desc()).limit(1)).first()
        parts = self._between(base.seq if base else 0, seq)
        if parts is None:
            raise StoreUnavailable(f"The table {evidence.name} lacks some of the changes up to number {seq}.")
        return self._delta(0, seq, [unpack(base.data)[0], *parts] if base else parts, complete=True)

    def needs_base(self, seq: int) -> bool:
        base = self._connection.scalar(sa.select(sa.func.max(evidence.c.seq)).where(self._bases))
        return seq - (base or 0) >= CHANGES_PER_BASE

    def pin(self, seq: int, time: int, contents: Arrays) -> None:
        """Add a base that is never thinned out, though it expires like the others."""
        self._connection.execute(evidence.delete().where(self._bases, evidence.c.seq == seq))
        self._insert(True, seq, ROLLBACK, time, contents)

    def summed(self, seq: int, horizon: int) -> Arrays:
        """Return the contents of a base at this number."""
        ledger = self.through(seq).total()
        forget_past_periods(ledger, horizon, horizon)
        ledger.drop_freed()
        return ledger.save()

    def compact(self, seq: int, time: int, contents: Arrays) -> None:
        """Add a base, and delete the changes and older bases that are no longer needed."""
        self._insert(True, seq, "", time, contents)
        # One run of changes stays, so that workers a little behind need not read the base.
        self._connection.execute(evidence.delete().where(self._changes, evidence.c.seq <= seq - CHANGES_PER_BASE))
        bases = sa.select(*evidence.c["seq", "created_at", "token"]).where(self._bases, evidence.c.seq < seq)
        periods, surplus = set(), []
        for base in self._connection.execute(bases.order_by(evidence.c.seq)):
            spacing = next((every for age, every in _RETENTION if time - base.created_at <= age), None)
            if spacing is None or (base.token != ROLLBACK and (spacing, base.created_at // spacing) in periods):
                surplus.append(base.seq)
            else:
                periods.add((spacing, base.created_at // spacing))
        self._connection.execute(evidence.delete().where(self._bases, evidence.c.seq.in_(surplus)))

    def _delta(self, after: int, through: int, parts: list[Arrays], complete: bool) -> EvidenceDelta:
        in_range = evidence.c.seq.between(after + 1, through)
        model_changes = self._find(in_range & evidence.c.token.in_([ROLLBACK, WARM_START])) if parts else []
        return EvidenceDelta(self.entry(through) or LogEntry(through), parts, complete, model_changes)

    def _find(self, condition: sa.ColumnElement[bool]) -> list[LogEntry]:
        query = sa.select(*evidence.c["seq", "token", "created_at"]).where(self._changes, condition)
        return [LogEntry(*row) for row in self._connection.execute(query)]

    def _between(self, after: int, through: int, skipped_token: str = "") -> list[Arrays] | None:
        wanted = sa.case((evidence.c.token != skipped_token, evidence.c.data))
        query = sa.select(wanted).where(self._changes, evidence.c.seq > after, evidence.c.seq <= through)
        rows = self._connection.scalars(query.order_by(evidence.c.seq)).all()
        return [unpack(data)[0] for data in rows if data is not None] if len(rows) == through - after else None

    def _insert(self, is_base: bool, seq: int, token: str, time: int, arrays: Arrays) -> None:
        row = {"is_base": is_base, "seq": seq, "token": token, "created_at": time, "data": pack(arrays)}
        insert = upsert(self._connection, evidence).on_conflict_do_nothing()
        self._connection.execute(insert, {"deployment": self._deployment, **row})
