"""Connections, transactions and migrations."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from stream_bandit import resources
from stream_bandit.errors import InvalidInput, StreamBanditError
from stream_bandit.store.tables import VERSION_TABLE, shards

REVISION = "0005"
ROWS_PER_STATEMENT = 5000
_DRIVERS = {"postgres": "postgresql+psycopg", "postgresql": "postgresql+psycopg", "sqlite": "sqlite"}
# A dead server or network must show up as an error within seconds. The URL can override each of these.
_POSTGRES_DEFAULTS = {"connect_timeout": "5", "tcp_user_timeout": "15000", "keepalives_idle": "5"}
# A worker that freezes in mid-checkpoint must not keep the deployment's lock from the others, so the server ends a
# transaction that is idle for this long. A worker that is merely slow asks for more time when it tries again.
IDLE_S, _LONGEST_IDLE_S = 5, 160
# With synchronous_commit off, a server process that crashes could lose commits without a change of identity.
_POSTGRES_LOCKING = sa.text("""
    SELECT set_config('idle_in_transaction_session_timeout', :idle, true), set_config('lock_timeout', '20s', true),
        set_config('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'local'), true)
""")
_POSTGRES_IDENTITY = sa.text("""
    SELECT concat_ws(' ', extract(epoch FROM pg_postmaster_start_time()), oid, pg_relation_filenode(:table)),
        current_setting('transaction_read_only')::boolean
    FROM pg_database WHERE datname = current_database()
""")
_MIGRATION_LOCK = sa.text("SELECT pg_advisory_xact_lock(hashtext('stream-bandit migrations'))")


class StoreUnavailable(StreamBanditError):
    """The database cannot be used just now. A running worker tries again."""


class Fenced(StreamBanditError):
    """Another worker has claimed one of this worker's shards."""


class Rewound(StreamBanditError):
    """The database lacks commits that it once had, as after a failover or a restore from backup."""

    def __init__(self, missing: str) -> None:
        super().__init__(f"The database has gone back in time: it no longer has {missing}.")


def in_statements(rows: int) -> list[slice]:
    """Split rows among statements. A transaction is idle while one is built, and the server ends a long idle one."""
    return [slice(start, start + ROWS_PER_STATEMENT) for start in range(0, rows, ROWS_PER_STATEMENT)]


def upsert(connection: sa.Connection, table: sa.Table) -> postgresql.Insert | sqlite.Insert:
    return postgresql.insert(table) if connection.dialect.name == "postgresql" else sqlite.insert(table)


class Database:
    def __init__(self, url: str) -> None:
        try:
            parsed = sa.make_url(url)
            parsed = parsed.set(drivername=_DRIVERS[parsed.get_backend_name()])
        except (sa.exc.ArgumentError, KeyError, ValueError):
            raise InvalidInput(
                "The database must be a URL such as postgresql://user:password@host/name or sqlite:///file.db."
            ) from None
        if "@" in (parsed.host or ""):
            raise InvalidInput("The database URL has more than one @. Write an @ in the password as %40.")
        self._is_postgres = parsed.drivername != "sqlite"
        if self._is_postgres:
            parsed = parsed.set(query={**_POSTGRES_DEFAULTS, **parsed.query})
        self._name = parsed.set(query={})._replace(username=None, password=None, drivername=parsed.get_backend_name())
        # PgBouncer in transaction mode gives each transaction any server connection, which lacks what was prepared.
        options = {"prepare_threshold": None} if self._is_postgres else {}
        self._engine = sa.create_engine(parsed, pool_pre_ping=True, hide_parameters=True, connect_args=options)
        self._idle_s = IDLE_S

    @contextmanager
    def transaction(self, locking: bool = False) -> Iterator[sa.Connection]:
        """Open a transaction. Pass `locking` if it writes, so that others never wait long for its locks."""
        began = time.monotonic()
        try:
            with self._engine.begin() as connection:
                if locking and self._is_postgres:
                    connection.execute(_POSTGRES_LOCKING, {"idle": f"{self._idle_s}s"})
                yield connection
            if locking and time.monotonic() - began < IDLE_S:
                self._idle_s = IDLE_S
        except sa.exc.DBAPIError as error:
            if locking and error.connection_invalidated and time.monotonic() - began >= self._idle_s:
                self._idle_s = min(2 * self._idle_s, _LONGEST_IDLE_S)
            cause = str(error.orig).strip().partition("\n")[0]
            raise StoreUnavailable(f"Cannot use the database {self._name}: {cause}") from None

    @contextmanager
    def snapshot(self) -> Iterator[sa.Connection]:
        """Open a transaction whose queries all see the same checkpoints."""
        with self.transaction() as connection:
            start = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ" if self._is_postgres else "BEGIN"
            connection.exec_driver_sql(start)
            yield connection

    def identity(self, connection: sa.Connection) -> str:
        """Return a name that changes whenever commits may have been lost: at a restart, a failover or a restore.

        Raises StoreUnavailable on a read-only replica, whose state is not the deployment's until it is promoted.
        """
        if not self._is_postgres:
            return str(connection.scalar(sa.text("PRAGMA schema_version")))  # Restoring a backup changes it.
        identity, is_read_only = connection.execute(_POSTGRES_IDENTITY, {"table": shards.name}).one()
        if is_read_only:
            self._engine.dispose()  # The address may lead to the new primary by now, but open connections do not.
            raise StoreUnavailable(f"Cannot use the database {self._name}: it is read-only, as a replica is.")
        return str(identity)

    def migrate(self) -> None:
        # Alembic is slow to import, and only `init` needs it.
        from alembic import command
        from alembic.config import Config

        with self.transaction() as connection:
            if self._is_postgres:
                connection.execute(_MIGRATION_LOCK)
            self._revision(connection)
            config = Config(attributes={"connection": connection})
            config.set_main_option("script_location", str(resources.directory("migrations")).replace("%", "%%"))
            command.upgrade(config, "head")

    def check(self) -> None:
        with self.transaction() as connection:
            if self._revision(connection) != REVISION:
                raise StreamBanditError(
                    f"The database {self._name} lacks this release's tables. Run `stream-bandit init`."
                )

    def _revision(self, connection: sa.Connection) -> str | None:
        if not sa.inspect(connection).has_table(VERSION_TABLE):
            return None
        column: sa.ColumnClause[Any] = sa.column("version_num")
        revision: str | None = connection.scalar(sa.select(column).select_from(sa.table(VERSION_TABLE)))
        if revision is not None and revision > REVISION:
            raise StreamBanditError(
                f"The database {self._name} is at migration {revision}, and this release knows up to {REVISION}. "
                "Upgrade stream-bandit."
            )
        return revision

    def close(self) -> None:
        self._engine.dispose()
