"""PostgreSQL from the system's package, with a password; a replica of it; and PgBouncer in front of it."""

import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import psycopg

from tests.services.server import HOST, PATIENCE_S, Server, free_ports, program, run


class Postgres(Server):
    # A fast and an immediate shutdown. SIGKILL would leave the server's children running.
    stop_signal = signal.SIGINT
    crash_signal = signal.SIGQUIT
    password = "database-secret-5f1c"

    def __init__(self):
        # Debian keeps the server's programs off the PATH.
        folders = [*map(str, Path("/usr/lib/postgresql").glob("*/bin")), os.environ["PATH"]]
        self._programs = Path(program("initdb", "postgresql", os.pathsep.join(folders))).resolve().parent
        self._user = "nobody" if os.geteuid() == 0 else None  # Postgres refuses to run as root.
        [self.port] = free_ports(1)
        self.url = f"postgresql://bandit:{self.password}@{HOST}:{self.port}/postgres"

    def query(self, statement):
        """Run one statement outside any transaction, and return its first value if it has one."""
        with psycopg.connect(self.url, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchone()[0] if cursor.description else None

    def replica(self):
        """A streaming replica, to use in a `with` block."""
        return Replica(self)

    def promote(self):
        assert self.query("SELECT pg_promote()")

    def _prepare(self):
        shutil.chown(self.directory, self._user or os.geteuid())
        (self.directory / "password").write_text(self.password)
        (self.directory / "password").chmod(0o644)
        options = ["--username=bandit", "--pwfile=password", "--auth=scram-sha-256", "--encoding=UTF8", "--no-locale"]
        run(self._programs / "initdb", *options, "--no-sync", "data", user=self._user, cwd=self.directory)

    def _launch(self, **output):
        command = [self._programs / "postgres", "-D", "data", "-h", HOST, "-p", str(self.port), "-k", ""]
        return subprocess.Popen(command, user=self._user, cwd=self.directory, **output)

    def _answers(self):
        return _accepts_connections(self.url)


class Replica(Postgres):
    """An asynchronous standby.

    with postgres.replica() as replica:
        replica.fall_behind()
        ...  # What is committed here will be lost.
        replica.take_over()
    """

    def __init__(self, primary):
        super().__init__()
        self._primary = primary

    def _prepare(self):
        shutil.chown(self.directory, self._user or os.geteuid())
        options = ["--dbname", self._primary.url, "--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
        run(self._programs / "pg_basebackup", *options, "--pgdata=data", user=self._user, cwd=self.directory)

    def fall_behind(self):
        """Receive all that the primary has committed so far, and nothing after that."""
        written = self._primary.query("SELECT pg_current_wal_flush_lsn()")
        self._wait_for(f"SELECT pg_last_wal_replay_lsn() >= '{written}'")
        self.query("ALTER SYSTEM SET primary_conninfo = ''")
        self.query("SELECT pg_reload_conf()")
        self._wait_for("SELECT count(*) = 0 FROM pg_stat_wal_receiver")

    def take_over(self, promote=True):
        """Crash the primary, and serve this replica's data at its address. The primary's object then stands for it.

        Without `promote` it is read-only until `primary.promote()`.
        """
        primary = self._primary
        self.query("ALTER SYSTEM SET primary_conninfo = ''")
        primary.crash()
        self.stop()
        shutil.rmtree(primary.directory / "data")
        (self.directory / "data").rename(primary.directory / "data")
        primary.start()
        if promote:
            primary.promote()

    def _wait_for(self, condition):
        deadline = time.monotonic() + PATIENCE_S
        while not self.query(condition):
            assert time.monotonic() < deadline, f"Gave up waiting for {condition}"
            time.sleep(0.05)


class PgBouncer(Server):
    """In transaction mode, with one server connection, so that every client shares it."""

    def __init__(self, postgres):
        self._program = program("pgbouncer", "pgbouncer", os.pathsep.join(["/usr/sbin", os.environ["PATH"]]))
        self._postgres = postgres
        self._user = "nobody" if os.geteuid() == 0 else None
        [self.port] = free_ports(1)
        self.url = postgres.url.replace(f":{postgres.port}/", f":{self.port}/")

    def _prepare(self):
        shutil.chown(self.directory, self._user or os.geteuid())
        (self.directory / "users").write_text(f'"bandit" "{Postgres.password}"\n')
        (self.directory / "pgbouncer.ini").write_text(
            f"[databases]\npostgres = host={HOST} port={self._postgres.port}\n"
            f"[pgbouncer]\nlisten_addr = {HOST}\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = scram-sha-256\nauth_file = users\npool_mode = transaction\ndefault_pool_size = 1\n"
        )

    def _launch(self, **output):
        return subprocess.Popen([self._program, "pgbouncer.ini"], user=self._user, cwd=self.directory, **output)

    def _answers(self):
        return _accepts_connections(self.url)


def _accepts_connections(url):
    try:
        psycopg.connect(url, connect_timeout=5).close()
    except psycopg.OperationalError:
        return False
    return True
