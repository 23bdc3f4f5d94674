"""Connections, transactions and migrations."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from stream_bandit import resources
from stream_bandit.errors import InvalidInput, StreamBanditError
from stream_bandit.store.tables import VERSION_TABLE

REVISION = "0003"
_DRIVERS = {"postgres": "postgresql+psycopg", "postgresql": "postgresql+psycopg", "sqlite": "sqlite"}
# A dead server or network must show up as an error within seconds. The URL can override each of these.
_POSTGRES_DEFAULTS = {"connect_timeout": "5", "tcp_user_timeout": "15000", "keepalives_idle": "5"}
# A worker that freezes in mid-checkpoint must not keep the deployment's lock from the others.
_POSTGRES_TIMEOUTS = sa.text(
    "SELECT set_config('idle_in_transaction_session_timeout', '5s', true), set_config('lock_timeout', '20s', true)"
)
_MIGRATION_LOCK = sa.text("SELECT pg_advisory_xact_lock(hashtext('stream-bandit migrations'))")


class StoreUnavailable(StreamBanditError):
    """The database cannot be used just now. A running worker tries again."""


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
        self._engine = sa.create_engine(parsed, pool_pre_ping=True, hide_parameters=True)

    @contextmanager
    def transaction(self, locking: bool = False) -> Iterator[sa.Connection]:
        try:
            with self._engine.begin() as connection:
                if locking and self._is_postgres:
                    connection.execute(_POSTGRES_TIMEOUTS)
                yield connection
        except sa.exc.DBAPIError as error:
            cause = str(error.orig).strip().partition("\n")[0]
            raise StoreUnavailable(f"Cannot use the database {self._name}: {cause}") from None

    @contextmanager
    def snapshot(self) -> Iterator[sa.Connection]:
        """A transaction whose queries all see the same checkpoints."""
        with self.transaction() as connection:
            start = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ" if self._is_postgres else "BEGIN"
            connection.exec_driver_sql(start)
            yield connection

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
