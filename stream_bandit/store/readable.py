"""The plain rows that people and `status` query: arms, totals and the catalog."""

import json
from functools import partial
from typing import Any

import numpy as np
import sqlalchemy as sa

from stream_bandit import engine
from stream_bandit.columns.hashing import keys_of
from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.evidence import CLICKS, EXPOSURE, Ledger
from stream_bandit.evidence.ledger import IMPRESSIONS, OVERDELIVERY, SPEND
from stream_bandit.store.database import in_statements, upsert
from stream_bandit.store.tables import ads, arms, deployments, rows_of, totals

_ARM_SUMS = ("impressions", "clicks", "spend_nanos", "overdelivery_nanos", "learned_clicks", "exposure")
_LABELS = ("name", "advertiser_id")


class ReadableRows:
    def __init__(self, connection: sa.Connection, deployment: str) -> None:
        self._connection, self._deployment = connection, deployment
        self._ours = partial(rows_of, deployment)

    def add_to_arms(self, evidence: Arrays, ad_ids: dict[int, str]) -> None:
        change = Ledger()
        change.merge({name: array for name, array in evidence.items() if name.startswith(("ads/", "books/"))})
        keys = np.union1d(change.ads.keys, change.books.keys)
        books, learned = change.books.get(keys), change.ads.get(keys)
        counts = books[:, :SPEND].round().astype(np.int64)
        for part in in_statements(len(keys)):
            columns = {
                "ad_key": keys[part].view(np.int64).tolist(),
                "ad_id": [ad_ids.get(key) for key in keys[part].tolist()],
                "impressions": counts[part, IMPRESSIONS].tolist(),
                "clicks": counts[part, CLICKS].tolist(),
                "spend_nanos": books[part, SPEND].tolist(),
                "overdelivery_nanos": books[part, OVERDELIVERY].tolist(),
                "learned_clicks": learned[part, CLICKS].tolist(),
                "exposure": learned[part, EXPOSURE].tolist(),
            }
            self._upsert(arms, columns, added=_ARM_SUMS)

    def add_to_totals(self, counts: dict[str, int]) -> None:
        self._upsert(totals, {"name": list(counts), "value": list(counts.values())}, added=("value",))

    def update_catalog(self, changes: dict[str, dict[str, Any] | None], topic_id: str, offset: int) -> None:
        ad_ids = list(changes)
        for part in in_statements(len(ad_ids)):
            kept = {ad_id: json.dumps(changes[ad_id]) for ad_id in ad_ids[part] if changes[ad_id] is not None}
            self._upsert(ads, {"ad_id": list(kept), "record": list(kept.values())})
            if removed := [ad_id for ad_id in ad_ids[part] if ad_id not in kept]:
                self._connection.execute(ads.delete().where(self._ours(ads), ads.c.ad_id.in_(removed)))
        update = deployments.update().where(self._ours(deployments))
        self._connection.execute(update.values(catalog_topic_id=topic_id, catalog_offset=offset))

    def catalog(self) -> tuple[dict[str, dict[str, Any]], int]:
        # The offset first: if the ads are then newer, reading the topic from there ends in the same catalog.
        offset = self._connection.scalar(sa.select(deployments.c.catalog_offset).where(self._ours(deployments)))
        rows = self._select(ads, "ad_id", "record")
        return {ad_id: json.loads(record) for ad_id, record in sorted(map(tuple, rows))}, offset or 0

    def ad_ids(self, keys: Array) -> list[str]:
        """Return the ids of those of these ads that were ever served, whether or not they have been removed."""
        query = sa.select(arms.c.ad_id).where(self._ours(arms), arms.c.ad_id.is_not(None))
        parts = (keys[part].view(np.int64).tolist() for part in in_statements(len(keys)))
        return [ad_id for part in parts for ad_id in self._connection.scalars(query.where(arms.c.ad_key.in_(part)))]

    def counts(self) -> dict[str, int]:
        return {row.name: row.value for row in self._select(totals, "name", "value")}

    def totals(self) -> dict[str, int]:
        counts = self.counts()
        warnings = {
            name: counts[name] for name in ("forwarded_requests", "unkeyed_requests", "caps_full") if counts.get(name)
        }
        return {
            **engine.totals(counts),
            **warnings,
            **{name: counts.get(name, 0) for name in ("dead_letters", "tombstones")},
        }

    def arms(self) -> list[dict[str, Any]]:
        rows = self._select(arms, "ad_key", "ad_id", *_ARM_SUMS)
        ad_ids = sorted({row.ad_id for row in [*rows, *self._select(ads, "ad_id")]} - {None})
        by_key = {row[0]: row[2:] for row in rows}
        nothing = (0,) * len(_ARM_SUMS)
        sums = np.array([by_key.get(key, nothing) for key in keys_of(ad_ids).view(np.int64).tolist()], float)
        sums = sums.reshape(-1, len(_ARM_SUMS))
        labels, unlabelled = self._labels(), dict.fromkeys(_LABELS)
        figures = engine.arm_rows(ad_ids, sums[:, :4], sums[:, 4], sums[:, 5])
        return [{**row, **labels.get(row["ad_id"], unlabelled)} for row in figures]

    def _labels(self) -> dict[str, dict[str, str | None]]:
        """Return the name and advertiser of each ad in the catalog that has either."""
        has_any = sa.or_(*(ads.c.record.contains(f'"{name}"') for name in _LABELS))  # Only those need parsing.
        rows = self._connection.execute(sa.select(ads.c.ad_id, ads.c.record).where(self._ours(ads), has_any))
        records = ((ad_id, json.loads(text)) for ad_id, text in rows)
        return {ad_id: {name: record.get(name) for name in _LABELS} for ad_id, record in records}

    def _select(self, table: sa.Table, *names: str) -> list[sa.Row[Any]]:
        return list(self._connection.execute(sa.select(*table.c[names]).where(self._ours(table))))

    def _upsert(self, table: sa.Table, columns: dict[str, list[Any]], added: tuple[str, ...] = ()) -> None:
        """Insert rows. Where one exists, add to the `added` columns, and replace the others unless with null."""
        if not any(columns.values()):
            return
        insert = upsert(self._connection, table)
        new, old = insert.excluded, table.c
        changes = {
            name: old[name] + new[name] if name in added else sa.func.coalesce(new[name], old[name])
            for name in columns
            if not old[name].primary_key
        }
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        insert = insert.on_conflict_do_update(index_elements=table.primary_key, set_=changes)
        if self._connection.dialect.name == "sqlite":
            self._connection.execute(insert.values(deployment=self._deployment), rows)
            return
        # One statement, where one for each row would take seconds over a large catalog while holding the lock.
        typed = (sa.column(name, old[name].type) for name in columns)
        given = (
            sa.func.json_to_recordset(sa.literal(rows, sa.JSON)).table_valued(*typed).render_derived(with_types=True)
        )
        self._connection.execute(
            insert.from_select(["deployment", *columns], sa.select(sa.literal(self._deployment), given))
        )
