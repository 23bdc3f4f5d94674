"""The store on both of its databases. The in-memory schedules rely on SQLite behaving as Postgres does."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from threading import Event
from types import SimpleNamespace
from uuid import uuid4

import numpy as np
import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from stream_bandit import StreamBanditError
from stream_bandit.columns.hashing import keys_of
from stream_bandit.engine import Changes
from stream_bandit.evidence import CLICKS, EXPOSURE, TRIES, Ledger
from stream_bandit.store import (
    Checkpoint,
    Fenced,
    LastSeen,
    LogEntry,
    Rewound,
    ShardCheckpoint,
    Store,
    StoreUnavailable,
    evidence_log,
    tables,
)
from stream_bandit.store import database as connections
from tests.conftest import serve
from tests.services import PgBouncer

AD = "shoes'; DROP TABLE bandit_arms; --"


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.services)])
def url(request, tmp_path):
    return f"sqlite:///{tmp_path}/state.db" if request.param == "sqlite" else request.getfixturevalue("database")


@pytest.fixture
def store(url, prefix):
    with closing(Store(url, prefix)) as opened:
        opened.migrate()
        yield opened


@pytest.fixture
def sql(url):
    engine = sa.create_engine(url.replace("postgresql://", "postgresql+psycopg://"))
    with engine.connect() as connection:
        yield connection
    engine.dispose()


def checkpoint(shards, shown=10, time=1000, horizon=0, evidence=None, ad_ids=None, lease_claim=None, **fields):
    ledger, key = Ledger(), keys_of([AD])
    for column, amount in ((TRIES, shown), (CLICKS, 2), (EXPOSURE, 8)):
        ledger.ads.add(key, column, np.array([float(amount)]))
    ledger.books.merge(key, np.array([[shown, 2.0, 0.0]]), shared=False)
    segments = [(shard, time, f"segment {time}".encode()) for shard in shards]
    evidence, ad_ids = evidence or ledger.save(), ad_ids or {int(key[0]): AD}
    changes = Changes(
        evidence, ad_ids, {"requests": shown}, b"state", lambda: segments, horizon, {}, None, lease_claim, False
    )
    positions = [ShardCheckpoint(shard, b"position", shown, 0) for shard in shards]
    return replace(Checkpoint(uuid4().hex, time, positions, changes, {}, {}, None), **fields)


class Owner:
    """Claims shards, and keeps track of what it has seen as a worker does."""

    def __init__(self, store, shards, name="owner"):
        self._store, claim = store, store.claim(shards, name)
        epochs = {stored.shard: stored.epoch for stored in claim.shards}
        tokens = {stored.shard: stored.checkpoint for stored in claim.shards}
        self.seen = LastSeen(name, epochs, tokens, LogEntry(), claim.server)

    def save(self, **changes):
        saved = checkpoint(self.seen.epochs, **changes)
        delta = self._store.save(saved, self.seen)
        self.seen = replace(self.seen, checkpoints=dict.fromkeys(self.seen.epochs, saved.token), evidence=delta.latest)
        return delta


def tries(delta):
    return delta.total().ads.sums[:, TRIES].sum()


def test_a_new_owner_gets_the_last_checkpoint_and_a_higher_epoch(store):
    Owner(store, [0]).save()

    claim = store.claim([0], "second")

    [shard] = claim.shards
    assert (shard.epoch, shard.position, claim.states[shard.checkpoint]) == (2, b"position", b"state")
    assert list(store.segments([0])) == [b"segment 1000"]


def test_one_lost_shard_refuses_the_whole_checkpoint(store):
    first = Owner(store, [0, 1], "first")
    store.claim([1], "second")

    with pytest.raises(Fenced):
        first.save()
    with pytest.raises(Fenced):
        store.claim([0, 1], "first", held=first.seen.epochs)

    assert store.status()["totals"]["requests"] == 0
    assert list(store.segments([0, 1])) == store.read_evidence().parts == []


def test_saving_a_checkpoint_again_changes_nothing(store):
    seen, once = Owner(store, [0]).seen, checkpoint([0])

    store.save(once, seen)
    store.save(once, seen)

    assert store.status()["totals"]["requests"] == tries(store.read_evidence()) == 10
    assert len(list(store.segments([0]))) == 1


def test_a_writer_hears_of_others_evidence_but_not_its_own(store):
    Owner(store, [1]).save(shown=7)

    delta = Owner(store, [0]).save()

    assert (tries(delta), delta.latest.seq, delta.complete) == (7, 2, False)


def test_tables_stop_growing_and_lose_no_evidence(store, sql, prefix, monkeypatch):
    monkeypatch.setattr(evidence_log, "CHANGES_PER_BASE", 4)
    owner, behind = Owner(store, [0]), Owner(store, [1])
    behind.save(shown=0, horizon=2000)

    sizes = []
    for seq in range(40):
        owner.save(time=seq, horizon=seq - 5)
        counts = [sa.select(sa.func.count()).where(t.c.deployment == prefix) for t in tables.metadata.sorted_tables]
        sizes.append(sum(sql.scalar(count) for count in counts))
        sql.rollback()

    assert sizes[19] == sizes[39]
    assert tries(store.read_evidence()) == tries(store.read_evidence(behind.seen)) == 400


def test_posteriors_are_plain_rows(store, sql, prefix):
    Owner(store, [0]).save()

    query = sa.text("SELECT ad_id, impressions, clicks, alpha, beta FROM bandit_posteriors WHERE deployment = :name")
    assert sql.execute(query, {"name": prefix}).all() == [(AD, 10, 2, 3, 7)]


def test_two_deployments_share_a_database_without_mixing(store, url, prefix):
    Owner(store, [0]).save(catalog={AD: {"ad_id": AD}}, catalog_position=("topic", 1))

    with closing(Store(url, prefix + "other.")) as other:
        assert other.claim([0], "owner").shards[0].epoch == 1
        assert (other.status()["ads"], other.catalog(), other.read_evidence().parts) == ([], ({}, 0), [])
    assert store.catalog() == ({AD: {"ad_id": AD}}, 1)


def test_migrations_build_the_tables_that_the_code_describes(store, sql):
    context = MigrationContext.configure(sql, opts={"version_table": tables.VERSION_TABLE})

    assert compare_metadata(context, tables.metadata) == []


def test_an_unreachable_database_is_named_without_its_password():
    with pytest.raises(StoreUnavailable, match=r"127\.0\.0\.1:1/ads") as raised:
        Store("postgresql://bandit:hunter2@127.0.0.1:1/ads?password=hunter2", "ads.").check()

    assert "hunter2" not in str(raised.value)


def test_a_database_without_tables_says_to_run_init(tmp_path):
    with pytest.raises(StreamBanditError, match="stream-bandit init"):
        Store(f"sqlite:///{tmp_path}/empty.db", "ads.").check()


def test_a_catalog_that_takes_many_statements_is_stored_whole(store, monkeypatch):
    monkeypatch.setattr(connections, "ROWS_PER_STATEMENT", 7)
    ad_ids = [f"ad-{number:02}" for number in range(50)]
    ledger, keys, owner = Ledger(), keys_of(ad_ids), Owner(store, [0])
    ledger.books.merge(keys, np.column_stack([np.arange(1.0, 51), np.zeros((50, 2))]), shared=False)
    names, catalog = dict(zip(keys.tolist(), ad_ids, strict=True)), {ad_id: {"ad_id": ad_id} for ad_id in ad_ids}

    owner.save(evidence=ledger.save(), ad_ids=names, catalog=catalog, catalog_position=("topic", 50))
    shown = [(ad["ad_id"], ad["impressions"]) for ad in store.status()["ads"]]
    owner.save(catalog=dict.fromkeys(ad_ids[:30]), catalog_position=("topic", 80))

    assert shown == list(zip(ad_ids, range(1, 51), strict=True))
    assert list(store.catalog()[0]) == ad_ids[30:]


@pytest.fixture
def impatient_store(database, prefix, monkeypatch):
    """On Postgres, which at first ends a transaction that is idle for a fifth of a second."""
    monkeypatch.setattr(connections, "IDLE_S", 0.2)
    with closing(Store(database, prefix)) as opened:
        opened.migrate()
        yield opened


def pausing(pause):
    """A claim of a lease, whose grant pauses while the deployment's lock is held."""
    return SimpleNamespace(grant=lambda *_: (pause(), {"amounts": np.zeros(1)})[1])


def test_a_checkpoint_that_is_too_slow_gets_more_time_until_it_succeeds(impatient_store):
    seen, slow = Owner(impatient_store, [0]).seen, checkpoint([0], lease_claim=pausing(lambda: time.sleep(0.5)))

    failures = 0
    while not impatient_store.totals()["requests"] and failures < 6:
        try:
            impatient_store.save(slow, seen)
        except StoreUnavailable:
            failures += 1

    assert failures >= 1
    assert impatient_store.totals()["requests"] == 10


def test_a_worker_that_freezes_while_it_holds_the_lock_loses_it(impatient_store):
    owner, is_frozen, wake = Owner(impatient_store, [0]), Event(), Event()
    with ThreadPoolExecutor(1) as executor:
        saving = executor.submit(owner.save, lease_claim=pausing(lambda: (is_frozen.set(), wake.wait(60))))
        assert is_frozen.wait(60)
        claim = impatient_store.claim([0], "successor")
        wake.set()

    assert isinstance(saving.exception(), StoreUnavailable)
    assert (claim.shards[0].epoch, claim.shards[0].checkpoint) == (2, None)


@pytest.fixture
def pgbouncer(postgres):
    yield from serve(lambda: PgBouncer(postgres))


def test_two_workers_share_a_server_connection_through_pgbouncer(pgbouncer, prefix):
    with closing(Store(pgbouncer.url, prefix)) as first, closing(Store(pgbouncer.url, prefix)) as second:
        first.migrate()
        owners = Owner(first, [0], "first"), Owner(second, [1], "second")
        for number in range(10):  # The driver would prepare a statement on its sixth use.
            for owner in owners:
                owner.save(time=number)

        assert first.totals()["requests"] == tries(second.read_evidence()) == 200
        assert len(list(first.segments([0, 1]))) == 20


def test_a_replica_refuses_workers_until_it_is_promoted_and_then_shows_what_was_lost(postgres, prefix):
    with closing(Store(postgres.url, prefix)) as store, postgres.replica() as replica:
        store.migrate()
        owner = Owner(store, [0])
        owner.save()
        replica.fall_behind()
        owner.save()
        replica.take_over(promote=False)
        try:
            assert store.status()["totals"]["requests"] == 10
            with pytest.raises(StoreUnavailable, match="read-only"):
                store.read_evidence(owner.seen)
        finally:
            postgres.promote()

        with pytest.raises(Rewound):
            owner.save()
        assert store.claim([0], "owner").server != owner.seen.server
        assert store.totals()["requests"] == 10
