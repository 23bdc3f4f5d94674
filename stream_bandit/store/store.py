"""One deployment's state in the database. An epoch on each shard fences out its former owners."""

import time
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any
from uuid import uuid4

import sqlalchemy as sa

from stream_bandit.columns.bundle import pack, unpack
from stream_bandit.columns.kernel import Arrays
from stream_bandit.engine import report
from stream_bandit.store.database import Database, upsert
from stream_bandit.store.evidence_log import EvidenceLog
from stream_bandit.store.history import History, State
from stream_bandit.store.readable import ReadableRows
from stream_bandit.store.records import Checkpoint, Claim, Fenced, News, StoredShard
from stream_bandit.store.tables import checkpoints, deployments, rows_of, segments, shards


class Store:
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

    def claim(self, wanted: Collection[int], owner: str, held: Collection[int] = ()) -> Claim:
        """Raise these shards' epochs and return their checkpoints. Those in `held` must be the owner's still."""
        with self._database.transaction(locking=True) as connection:
            self._lock(connection)
            rows = {row.shard: row for row in connection.execute(sa.select(shards).where(self._ours(shards)))}
            if lost := [shard for shard in held if shard not in rows or rows[shard].owner != owner]:
                raise Fenced(f"Another worker has claimed shards {lost}.")
            claimed = []
            for shard in sorted(wanted):
                if row := rows.get(shard):
                    stored = StoredShard(shard, row.epoch + 1, row.checkpoint, row.position)
                    connection.execute(self._update_shard(shard).values(epoch=stored.epoch, owner=owner))
                else:
                    stored = StoredShard(shard, 1, None, rows[0].position if 0 in rows else None)
                    values = {"shard": shard, "epoch": 1, "owner": owner, "position": stored.position, "lag": 0}
                    connection.execute(shards.insert().values(deployment=self._deployment, **values))
                claimed.append(stored)
            tokens = checkpoints.c.token.in_({shard.checkpoint for shard in claimed} - {None})
            states = connection.execute(sa.select(checkpoints).where(self._ours(checkpoints), tokens))
            topic_id = sa.select(deployments.c.catalog_topic_id).where(self._ours(deployments))
            return Claim(claimed, {row.token: row.state for row in states}, connection.scalar(topic_id))

    def segments(self, of_shards: Collection[int]) -> Iterator[bytes]:
        """Oldest first. Only an owner changes a shard's segments, so after a claim they hold still."""
        query = sa.select(segments.c.data).where(self._ours(segments), segments.c.shard.in_(of_shards))
        with self._database.transaction() as connection:
            yield from connection.scalars(query.order_by(segments.c.newest).execution_options(yield_per=64))

    def save(self, checkpoint: Checkpoint, seen: int) -> News:
        """Store the checkpoint in one transaction, and return the evidence from others since `seen`."""
        with self._database.transaction(locking=True) as connection:
            # The bulk goes first, so that other workers do not wait for it.
            self._add_segments(connection, checkpoint)
            self._lock(connection)
            if not self._fence(connection, checkpoint):
                self._write(connection, checkpoint)
            lease = self._lease(connection, checkpoint, seen)
        with self._database.transaction() as connection:
            log = EvidenceLog(connection, self._deployment)
            news = log.since(seen, checkpoint.token)
            if log.needs_base(news.seq):
                log.compact(news.seq, checkpoint.time, checkpoint.horizon)
            return replace(news, lease=lease)

    def news(self, seen: int | None) -> News:
        with self._database.transaction() as connection:
            return EvidenceLog(connection, self._deployment).since(seen)

    def add_evidence(self, change: Arrays) -> None:
        """Add to what every worker has learned. They pick it up at their next checkpoint."""
        with self._database.transaction(locking=True) as connection:
            self._lock(connection)
            EvidenceLog(connection, self._deployment).append(uuid4().hex, time.time_ns() // 10**6, change)
            ReadableRows(connection, self._deployment).add_to_arms(change, {})

    def catalog(self) -> tuple[dict[str, dict[str, Any]], int]:
        """The checkpointed ads by id, and the offset in the catalog topic from which to read on."""
        with self._database.transaction() as connection:
            return ReadableRows(connection, self._deployment).catalog()

    def newest_state(self) -> bytes | None:
        """That of the latest checkpoint of any worker."""
        pointed_to = sa.and_(self._ours(shards), shards.c.checkpoint == checkpoints.c.token)
        query = sa.select(checkpoints.c.state).join(shards, pointed_to).where(self._ours(checkpoints))
        with self._database.transaction() as connection:
            state: bytes | None = connection.scalar(query.order_by(shards.c.checkpointed_at.desc()).limit(1))
            return state

    def ad_ids(self) -> list[str]:
        with self._database.transaction() as connection:
            return ReadableRows(connection, self._deployment).ad_ids()

    def status(self) -> dict[str, Any]:
        columns = shards.c["shard", "owner", "epoch", "requests_offset", "lag", "checkpointed_at"]
        with self._database.snapshot() as connection:
            rows = ReadableRows(connection, self._deployment)
            owners = connection.execute(sa.select(*columns).where(self._ours(shards)).order_by(shards.c.shard))
            owned, ads = [dict(row) for row in owners.mappings()], rows.arms()
            lift = report.lift(rows.counts(), sum(ad["impressions"] for ad in ads))
            return {"totals": rows.totals(), "ads": ads, "lift": lift, "shards": owned}

    def totals(self) -> dict[str, int]:
        with self._database.transaction() as connection:
            return ReadableRows(connection, self._deployment).totals()

    def retained_states(self) -> list[State]:
        with self._database.transaction() as connection:
            return History(connection, self._deployment).states()

    def roll_back(self, to_ms: int, now_ms: int) -> State:
        """Return what was learned to the last state retained from `to_ms` or before, and say which that was."""
        # Planned outside the lock, which the workers' checkpoints wait for.
        with self._database.snapshot() as connection:
            rollback = History(connection, self._deployment).plan(to_ms, now_ms)
        with self._database.transaction(locking=True) as connection:
            self._lock(connection)
            History(connection, self._deployment).apply(rollback, now_ms)
            ReadableRows(connection, self._deployment).add_to_arms(rollback.change, {})
        return rollback.target

    def _update_shard(self, shard: int) -> sa.Update:
        return shards.update().where(self._ours(shards), shards.c.shard == shard)

    def _lock(self, connection: sa.Connection) -> None:
        insert = upsert(connection, deployments).values(deployment=self._deployment, evidence_seq=0, catalog_offset=0)
        unchanged = {"evidence_seq": deployments.c.evidence_seq}
        connection.execute(insert.on_conflict_do_update(index_elements=deployments.primary_key, set_=unchanged))

    def _fence(self, connection: sa.Connection, checkpoint: Checkpoint) -> bool:
        """Raise if any of its shards has a later owner. Return whether this checkpoint is stored already."""
        query = sa.select(*shards.c["shard", "epoch", "checkpoint"]).where(self._ours(shards))
        rows = {row.shard: row for row in connection.execute(query)}
        if lost := [own.shard for own in checkpoint.shards if getattr(rows.get(own.shard), "epoch", 0) != own.epoch]:
            raise Fenced(f"Another worker has claimed shards {lost}.")
        return any(row.checkpoint == checkpoint.token for row in rows.values())

    def _lease(self, connection: sa.Connection, checkpoint: Checkpoint, seen: int) -> Arrays | None:
        """Grant the checkpoint its lease, once. A dead worker's lease goes with its row, when no shard needs that."""
        if checkpoint.lease_claim is None:
            return None
        # From the shards, since an owner that has yet to checkpoint may be serving too.
        stored = shards.outerjoin(checkpoints, self._ours(checkpoints) & (shards.c.checkpoint == checkpoints.c.token))
        rows = sa.select(*checkpoints.c["token", "lease"]).select_from(stored).where(self._ours(shards)).distinct()
        leases = {row.token: unpack(row.lease)[0] if row.lease else {} for row in connection.execute(rows)}
        if granted := leases.pop(checkpoint.token, None):
            return granted
        news = EvidenceLog(connection, self._deployment).since(seen, checkpoint.token)
        lease = checkpoint.lease_claim.grant(news.parts, news.complete, leases.values())
        own = checkpoints.update().where(self._ours(checkpoints), checkpoints.c.token == checkpoint.token)
        connection.execute(own.values(lease=pack(lease)))
        return lease

    def _add_segments(self, connection: sa.Connection, checkpoint: Checkpoint) -> None:
        insert = upsert(connection, segments).values(deployment=self._deployment, token=checkpoint.token)
        if rows := [{"shard": shard, "newest": newest, "data": data} for shard, newest, data in checkpoint.segments]:
            connection.execute(insert.on_conflict_do_nothing(), rows)

    def _write(self, connection: sa.Connection, checkpoint: Checkpoint) -> None:
        token, deployment = checkpoint.token, self._deployment
        connection.execute(checkpoints.insert().values(deployment=deployment, token=token, state=checkpoint.state))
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
        connection.execute(segments.delete().where(self._ours(segments), owned, segments.c.newest < checkpoint.horizon))

        if any(len(array) for array in checkpoint.evidence.values()):
            EvidenceLog(connection, deployment).append(token, checkpoint.time, checkpoint.evidence)
        rows = ReadableRows(connection, deployment)
        rows.add_to_arms(checkpoint.evidence, checkpoint.ad_ids)
        rows.add_to_totals(checkpoint.counts)
        if checkpoint.catalog_position is not None:
            rows.update_catalog(checkpoint.catalog, *checkpoint.catalog_position)
