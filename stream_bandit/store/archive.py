"""Keeps the counts and spend of ads and campaigns that workers have freed, so that limits hold if one returns."""

import json
from collections.abc import Iterator

import numpy as np
import sqlalchemy as sa

from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.evidence import Ledger
from stream_bandit.store.database import in_statements
from stream_bandit.store.evidence_log import ARCHIVE, EvidenceLog
from stream_bandit.store.tables import archive, rows_of

_TALLIES = ("books", "limits")  # What was only learned about an ad is not kept.


class Archive:
    """Reads and writes the archive table. To write, the caller must hold the deployment's lock."""

    def __init__(self, connection: sa.Connection, deployment: str) -> None:
        self._connection, self._deployment, self._log = connection, deployment, EvidenceLog(connection, deployment)

    def free(self, change: Arrays, time: int) -> None:
        """Append a change that subtracts rows from the evidence, and keep those rows here."""
        seq = self._log.append(ARCHIVE, time, change)
        insert = archive.insert().values(deployment=self._deployment, seq=seq)
        for tally in _TALLIES:
            keys, sums = change[f"{tally}/keys"].view(np.int64).tolist(), (-change[f"{tally}/sums"]).tolist()
            rows = [{"key": key, "tally": tally, "sums": json.dumps(row)} for key, row in zip(keys, sums, strict=True)]
            for part in in_statements(len(rows)):
                self._connection.execute(insert, rows[part])

    def restore(self, keys: Array, time: int) -> None:
        """Put any rows with these keys back into the evidence."""
        change, found = Ledger(), False
        for condition in self._rows_with(keys):
            for key, tally, text in self._connection.execute(
                archive.delete().where(condition).returning(*archive.c["key", "tally", "sums"])
            ):
                sums, found = np.array([json.loads(text)]), True
                change.tally(tally, sums.shape[1]).add_rows(np.array([key]).view(np.uint64), sums)
        if found:
            self._log.append(ARCHIVE, time, change.save())

    def holds(self, keys: Array) -> Array:
        """Return which of these keys have been freed."""
        found = [
            key
            for condition in self._rows_with(keys)
            for key in self._connection.scalars(sa.select(archive.c.key).where(condition))
        ]
        return np.isin(keys.view(np.int64), found)

    def _rows_with(self, keys: Array) -> Iterator[sa.ColumnElement[bool]]:
        for part in in_statements(len(keys)):
            yield rows_of(self._deployment, archive) & archive.c.key.in_(keys[part].view(np.int64).tolist())
