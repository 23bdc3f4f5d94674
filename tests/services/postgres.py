"""PostgreSQL from the system's package, with a password."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import psycopg

from tests.services.server import HOST, Server, free_ports, program, run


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
        try:
            psycopg.connect(self.url, connect_timeout=5).close()
        except psycopg.OperationalError:
            return False
        return True
