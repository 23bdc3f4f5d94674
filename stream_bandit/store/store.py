"""Stores one deployment's state in the database. An epoch on each shard fences out its former owners."""

import time
from collections.abc import Callable, Collection, Generator, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import sqlalchemy as sa

from stream_bandit.columns.bundle import pack, unpack
from stream_bandit.columns.hashing import keys_of
from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.engine import Changes, campaign_keys, lift
from stream_bandit.store.archive import Archive
from stream_bandit.store.database import Database, Fenced, Rewound, upsert
from stream_bandit.store.evidence_log import OVERDELIVERY, WARM_START, EvidenceDelta, EvidenceLog, LogEntry
from stream_bandit.store.history import History, RetainedState
from stream_bandit.store.readable import ReadableRows
from stream_bandit.store.tables import checkpoints, deployments, rows_of, segments, shards
from stream_bandit.store.workers import Roster, RunningWorker, WorkerRows


@dataclass(frozen=True)
class StoredShard:
    shard: int
    epoch: int
    checkpoint: str | None
    position: bytes | None  # Until its first checkpoint, this is shard 0's from when the shard appeared.


@dataclass(frozen=True)
class ClaimedShards:
    shards: list[StoredShard]
    states: dict[str, bytes]  # The workers' states, by checkpoint token.
    catalog_topic_id: str | None
    server: str


@dataclass(frozen=True)
class ShardCheckpoint:
    shard: int
    position: bytes
    requests_offset: int
    lag: int


@dataclass(frozen=True)
class Checkpoint:
    """All that changed on one worker since its last checkpoint. It is stored whole or not at all."""

    token: str  # It is unique, so writing the checkpoint again after a lost reply changes nothing.
    time: int
    shards: list[ShardCheckpoint]
    changes: Changes
    counts: dict[str, int]  # The worker's own, such as dead letters. The engine's are in `changes`.
    catalog: dict[str, dict[str, Any] | None]  # None removes the ad.
    catalog_position: tuple[str, int] | None  # The topic id and next offset, from the owner of shard 0 only.
    shard_count: int = 0  # The whole deployment's, since a rewound database may lack some shards' rows.


@dataclass(frozen=True)
class LastSeen:
    """What a worker last wrote to the database and read from it. The store checks that all of it is still there."""

    owner: str
    epochs: dict[int, int]  # By shard.
    checkpoints: dict[int, str | None]  # The token of each shard's last checkpoint.
    evidence: LogEntry
    server: str  # The identity of the database server, from `ClaimedShards` or `EvidenceDelta`.


class Store:
    """All that workers and commands read from the database or write to it. Any call may raise StoreUnavailable."""

    def __init__(self, url: str, deployment: str) -> None:
        self._database = Database(url)
        self._deployment, self._ours = deployment, partial(rows_of, deployment)

    def migrate(self) -> None:
        self._database.migrate()

    def check(self) -> None:
        """Raise unless the database answers and has this release's tables."""
        self._database.check()

    def close(self) -> None:
        self._database.close()

    def claim(self, wanted: Collection[int], owner: str, held: Mapping[int, int] | None = None) -> ClaimedShards:
        """Raise these shards' epochs and return their checkpoints.

        `held` has the epochs of the shards that the owner serves now. Raises Fenced if another has claimed one.
        """
        held = held or {}
        with self._database.transaction(locking=True) as connection:
            server = self._database.identity(connection)
            self._lock(connection)
            rows = self._shard_rows(connection, owner, held)
            query = sa.select(*shards.c["shard", "position"]).where(self._ours(shards))
            positions = {row.shard: row.position for row in connection.execute(query)}
            claimed = []
            for shard in sorted(wanted):
                if row := rows.get(shard):
                    stored = StoredShard(
                        shard, max(row.epoch, held.get(shard, 0)) + 1, row.checkpoint, positions[shard]
                    )
                    connection.execute(self._update_shard(shard).values(epoch=stored.epoch, owner=owner))
                else:
                    stored = StoredShard(shard, held.get(shard, 0) + 1, None, positions.get(0))
                    values = {"shard": shard, "epoch": stored.epoch, "position": stored.position, "lag": 0}
                    connection.execute(shards.insert().values(deployment=self._deployment, owner=owner, **values))
                claimed.append(stored)
            tokens = checkpoints.c.token.in_({shard.checkpoint for shard in claimed} - {None})
            states = connection.execute(sa.select(checkpoints).where(self._ours(checkpoints), tokens))
            topic_id = sa.select(deployments.c.catalog_topic_id).where(self._ours(deployments))
            return ClaimedShards(claimed, {row.token: row.state for row in states}, connection.scalar(topic_id), server)

    def segments(self, of_shards: Collection[int]) -> Generator[bytes]:
        """Yield these shards' segments, oldest first. Only an owner changes them, so they are stable after a claim."""
        query = sa.select(segments.c.data).where(self._ours(segments), segments.c.shard.in_(of_shards))
        with self._database.transaction() as connection:
            yield from connection.scalars(query.order_by(segments.c.newest).execution_options(yield_per=64))

    def save(self, checkpoint: Checkpoint, seen: LastSeen) -> EvidenceDelta:
        """Store the checkpoint in one transaction, and return the evidence from others that is new to its worker.

        Raises Fenced if a shard has a new owner, and Rewound if the database has lost anything in `seen`.
        """
        checkpoint.changes.segments()  # They are built once, and that is too slow for inside the transaction.
        with self._database.transaction(locking=True) as connection:
            server = self._database.identity(connection)
            # The segments are large, so they are written before taking the lock that other workers wait for.
            self._add_segments(connection, checkpoint)
            self._lock(connection)
            (log := EvidenceLog(connection, self._deployment)).require(seen.evidence)
            # Settling and leasing both need the other workers' changes, which are read at most once.
            unseen = cache(partial(log.since, seen.evidence, checkpoint.token))
            if not self._fence(connection, seen, checkpoint.token):
                self._write(connection, checkpoint)
                self._settle(connection, checkpoint, unseen)
            lease = self._lease(connection, checkpoint, seen, server, unseen)
        delta = self._evidence_since(seen, checkpoint.token)
        if delta.latest.seq:
            self._compact(checkpoint, delta.latest)
        return replace(delta, lease=lease)

    def read_evidence(self, seen: LastSeen | None = None) -> EvidenceDelta:
        """Return all the evidence, or with `seen` what is new to that worker, after the same checks as `save`."""
        if seen is not None:
            return self._evidence_since(seen)
        with self._database.snapshot() as connection:
            return EvidenceLog(connection, self._deployment).since(None)

    def verify(self, seen: LastSeen) -> None:
        """Raise Fenced or Rewound unless the worker's shards are as it left them."""
        with self._database.transaction() as connection:
            self._database.identity(connection)
            self._fence(connection, seen)

    def lost(self, changes: Collection[LogEntry]) -> list[LogEntry]:
        """Return those of these entries that the database has lost by going back in time."""
        with self._database.snapshot() as connection:
            return EvidenceLog(connection, self._deployment).lost(changes)

    def add_evidence(self, change: Arrays) -> None:
        """Add to what every worker has learned. They pick it up at their next checkpoint."""
        with self._database.transaction(locking=True) as connection:
            self._lock(connection)
            EvidenceLog(connection, self._deployment).append(WARM_START, time.time_ns() // 10**6, change)
            ReadableRows(connection, self._deployment).add_to_arms(change, {})

    def narrow_partitioners(self, proposed: list[str]) -> list[str]:
        """Keep those of the stored partitioners that are also proposed, unless none is, and return what is stored."""
        with self._database.transaction(locking=True) as connection:
            self._lock(connection)
            stored = connection.scalar(sa.select(deployments.c.partitioners).where(self._ours(deployments))) or ""
            kept = [name for name in stored.split() if name in proposed] or stored.split() or proposed
            connection.execute(deployments.update().where(self._ours(deployments)).values(partitioners=" ".join(kept)))
            return kept

    def catalog(self) -> tuple[dict[str, dict[str, Any]], int]:
        """Return the checkpointed ads by id, and the offset in the catalog topic from which to read on."""
        with self._database.transaction() as connection:
            return ReadableRows(connection, self._deployment).catalog()

    def newest_state(self) -> bytes | None:
        """Return the worker state of the latest checkpoint of any worker."""
        pointed_to = sa.and_(self._ours(shards), shards.c.checkpoint == checkpoints.c.token)
        query = sa.select(checkpoints.c.state).join(shards, pointed_to).where(self._ours(checkpoints))
        with self._database.transaction() as connection:
            state: bytes | None = connection.scalar(query.order_by(shards.c.checkpointed_at.desc()).limit(1))
            return state

    def ad_ids(self, keys: Array) -> list[str]:
        with self._database.transaction() as connection:
            return ReadableRows(connection, self._deployment).ad_ids(keys)

    def status(self) -> dict[str, Any]:
        """Return the totals, ads, lift and shards that `stream-bandit status` shows."""
        columns = shards.c["shard", "owner", "epoch", "requests_offset", "lag", "checkpointed_at"]
        with self._database.snapshot() as connection:
            rows = ReadableRows(connection, self._deployment)
            owners = connection.execute(sa.select(*columns).where(self._ours(shards)).order_by(shards.c.shard))
            owned, ads = [dict(row) for row in owners.mappings()], rows.arms()
            totals, counts = rows.totals(), rows.counts()
            over_floor = lift(counts, sum(ad["impressions"] for ad in ads))
            return {"totals": totals, "ads": ads, "lift": over_floor, "shards": owned}

    def totals(self) -> dict[str, int]:
        with self._database.transaction() as connection:
            return ReadableRows(connection, self._deployment).totals()

    def retained_states(self) -> list[RetainedState]:
        with self._database.transaction() as connection:
            return History(connection, self._deployment).states()

    def roll_back(self, to_ms: int, now_ms: int) -> RetainedState:
        """Roll what was learned back to the last state retained from `to_ms` or before, and return that state."""
        # The plan is made outside the lock, because the workers' checkpoints wait for that.
        with self._database.snapshot() as connection:
            rollback = History(connection, self._deployment).plan(to_ms, now_ms)
        with self._database.transaction(locking=True) as connection:
            self._lock(connection)
            History(connection, self._deployment).apply(rollback, now_ms)
            ReadableRows(connection, self._deployment).add_to_arms(rollback.change, {})
        return rollback.target

    def check_in(self, name: str, settings: dict[str, Any], now_ms: int) -> Roster:
        """Record that this worker is running with these settings, and return what the others are doing."""
        with self._database.transaction() as connection:
            return WorkerRows(connection, self._deployment).check_in(name, settings, now_ms)

    def check_out(self, name: str) -> None:
        with self._database.transaction() as connection:
            WorkerRows(connection, self._deployment).check_out(name)

    def running_workers(self, now_ms: int) -> list[RunningWorker]:
        with self._database.transaction() as connection:
            return WorkerRows(connection, self._deployment).running(now_ms)

    def _evidence_since(self, seen: LastSeen, own_token: str = "") -> EvidenceDelta:
        with self._database.snapshot() as connection:
            server = self._database.identity(connection)
            if not own_token:  # A checkpoint has just passed the fence.
                self._fence(connection, seen)
            return replace(EvidenceLog(connection, self._deployment).since(seen.evidence, own_token), server=server)

    def _update_shard(self, shard: int) -> sa.Update:
        return shards.update().where(self._ours(shards), shards.c.shard == shard)

    def _lock(self, connection: sa.Connection) -> None:
        """Take the deployment's lock until the transaction ends, creating its row if need be."""
        insert = upsert(connection, deployments).values(deployment=self._deployment, evidence_seq=0, catalog_offset=0)
        unchanged = {"evidence_seq": deployments.c.evidence_seq}
        connection.execute(insert.on_conflict_do_update(index_elements=deployments.primary_key, set_=unchanged))

    def _fence(self, connection: sa.Connection, seen: LastSeen, token: str = "") -> bool:
        """Raise unless the worker's shards are as it left them. Return whether checkpoint `token` is stored already."""
        rows = self._shard_rows(connection, seen.owner, seen.epochs)
        for shard, epoch in seen.epochs.items():
            if shard not in rows or rows[shard].epoch < epoch:
                raise Rewound(f"this worker's claim of shard {shard}")
            if rows[shard].epoch > epoch:
                raise Fenced(f"Shard {shard} has been claimed again.")
            if rows[shard].checkpoint not in (seen.checkpoints[shard], token):
                raise Rewound(f"the last checkpoint of shard {shard}")
        return any(rows[shard].checkpoint == token for shard in seen.epochs)

    def _shard_rows(self, connection: sa.Connection, owner: str, held: Mapping[int, int]) -> dict[int, sa.Row[Any]]:
        """Return each shard's owner, epoch and checkpoint.

        Raises Fenced if another worker has claimed any of `held`.
        """
        query = sa.select(*shards.c["shard", "owner", "epoch", "checkpoint"]).where(self._ours(shards))
        rows = {row.shard: row for row in connection.execute(query)}
        # A rewound database issues epochs again, so the same epoch under another owner's name is a later claim too.
        if lost := [s for s, epoch in held.items() if s in rows and rows[s].owner != owner and rows[s].epoch >= epoch]:
            raise Fenced(f"Another worker has claimed shards {lost}.")
        return rows

    def _settle(self, connection: sa.Connection, checkpoint: Checkpoint, unseen: Callable[[], EvidenceDelta]) -> None:
        """Write off what the checkpoint charged past a budget, now that every other worker's charges are known."""
        settlement = checkpoint.changes.settlement
        if settlement and (change := settlement.overdelivery(unseen().parts, unseen().complete)):
            EvidenceLog(connection, self._deployment).append(OVERDELIVERY, checkpoint.time, change)
            ReadableRows(connection, self._deployment).add_to_arms(change, {})

    def _lease(
        self,
        connection: sa.Connection,
        checkpoint: Checkpoint,
        seen: LastSeen,
        server: str,
        unseen: Callable[[], EvidenceDelta],
    ) -> Arrays | None:
        """Grant the checkpoint its lease, once. A dead worker's lease ends when its last shard is checkpointed again.

        A lease is stamped with the server that its worker knew. Under any other server it may not be that worker's
        last, so it counts as unknown, and nothing new is granted until its shards have been checkpointed again.
        """
        if (claim := checkpoint.changes.lease_claim) is None:
            return None
        query = sa.select(*checkpoints.c["token", "lease"]).where(self._ours(checkpoints))
        stored = {row.token: unpack(row.lease) for row in connection.execute(query) if row.lease}
        if checkpoint.token in stored:
            return stored[checkpoint.token][0]
        known = {token: lease for token, (lease, notes) in stored.items() if notes.get("server") == server}
        # This goes by the shards, since an owner that has yet to checkpoint may be serving too.
        token_of = {shard: row.checkpoint for shard, row in self._shard_rows(connection, seen.owner, {}).items()}
        others = {token_of.get(shard) for shard in {*token_of, *range(checkpoint.shard_count)}} - {checkpoint.token}
        if seen.server != server:
            others.add(None)  # This worker's own shards may have had an owner whose claim was lost.
        lease = claim.grant(unseen().parts, unseen().complete, [known.get(token, {}) for token in others])
        own = checkpoints.update().where(self._ours(checkpoints), checkpoints.c.token == checkpoint.token)
        connection.execute(own.values(lease=pack(lease, {"server": seen.server})))
        return lease

    def _compact(self, checkpoint: Checkpoint, latest: LogEntry) -> None:
        """Sum the evidence log into a new base, if enough changes have been added since the last one."""
        # The sum is worked out in a transaction that holds no lock, since it can take long.
        with self._database.snapshot() as connection:
            log = EvidenceLog(connection, self._deployment)
            if not log.needs_base(latest.seq):
                return
            contents = log.summed(latest.seq, checkpoint.changes.horizon)
        with self._database.transaction(locking=True) as connection:
            log = EvidenceLog(connection, self._deployment)
            log.require(latest)
            log.compact(latest.seq, checkpoint.time, contents)

    def _add_segments(self, connection: sa.Connection, checkpoint: Checkpoint) -> None:
        insert = upsert(connection, segments).values(deployment=self._deployment, token=checkpoint.token)
        if rows := [
            {"shard": shard, "newest": newest, "data": data} for shard, newest, data in checkpoint.changes.segments()
        ]:
            connection.execute(insert.on_conflict_do_nothing(), rows)

    def _write(self, connection: sa.Connection, checkpoint: Checkpoint) -> None:
        token, deployment, changes = checkpoint.token, self._deployment, checkpoint.changes
        connection.execute(checkpoints.insert().values(deployment=deployment, token=token, state=changes.worker_state))
        update = shards.update().where(self._ours(shards), shards.c.shard == sa.bindparam("own"))
        connection.execute(
            update.values(checkpoint=token, checkpointed_at=checkpoint.time),
            [
                {"own": own.shard, "position": own.position, "requests_offset": own.requests_offset, "lag": own.lag}
                for own in checkpoint.shards
            ],
        )
        in_use = sa.select(shards.c.checkpoint).where(self._ours(shards), shards.c.checkpoint.is_not(None))
        connection.execute(checkpoints.delete().where(self._ours(checkpoints), checkpoints.c.token.not_in(in_use)))
        owned = segments.c.shard.in_([own.shard for own in checkpoint.shards])
        connection.execute(segments.delete().where(self._ours(segments), owned, segments.c.newest < changes.horizon))

        if any(len(array) for array in changes.evidence.values()):
            EvidenceLog(connection, deployment).append(token, checkpoint.time, changes.evidence)
        rows = ReadableRows(connection, deployment)
        rows.add_to_arms(changes.evidence, changes.ad_ids)
        rows.add_to_totals(changes.counts | checkpoint.counts)
        archive = Archive(connection, deployment)
        if changes.freed:
            archive.free(changes.freed, checkpoint.time)
        if checkpoint.catalog_position is not None:
            rows.update_catalog(checkpoint.catalog, *checkpoint.catalog_position)
            # No worker is leased a new limit before this one has stored it, so archived spend is always restored first.
            records = [record for record in checkpoint.catalog.values() if record]
            campaigns = campaign_keys(list({record.get("campaign_id") for record in records} - {None}))
            archive.restore(np.append(keys_of([record["ad_id"] for record in records]), campaigns), checkpoint.time)
