"""What the servers share: a scratch directory, a process, and a wait until it answers."""

import random
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from abc import ABC, abstractmethod
from contextlib import ExitStack, contextmanager
from pathlib import Path

HOST = "127.0.0.1"
PATIENCE_S = 180
_PORTS_GIVEN = set()  # A cluster chooses all of its ports before it listens on any.


class NotInstalled(Exception):
    """A program that a server needs is missing. The message says what to install."""


def program(name, package, path=None):
    found = shutil.which(name, path=path)
    if found is None:
        raise NotInstalled(f"{name} is missing: install it (on Debian or Ubuntu, apt-get install {package})")
    return found


def run(*command, **options):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stdout[-4000:]}")


def free_ports(count):
    """Ports below the range given to outgoing connections, so that they are still free at a restart."""
    ports = []
    for port in random.SystemRandom().sample(range(20_000, 32_000), 1000):
        if port in _PORTS_GIVEN:
            continue
        with socket.socket() as listener:
            try:
                listener.bind((HOST, port))
            except OSError:
                continue
        ports.append(port)
        _PORTS_GIVEN.add(port)
        if len(ports) == count:
            return ports
    raise RuntimeError("No free port on loopback")


class Server(ABC):
    """Runs inside a `with` block. It keeps its data and its address from `stop` or `crash` to the next `start`."""

    stop_signal = signal.SIGTERM
    crash_signal = signal.SIGKILL
    process = None

    @abstractmethod
    def _prepare(self):
        """Fill the empty directory."""

    @abstractmethod
    def _launch(self, **output):
        """Return the server's process."""

    @abstractmethod
    def _answers(self):
        """Whether clients can use the server."""

    def __enter__(self):
        with ExitStack() as cleanup:
            cleanup.enter_context(self.prepared())
            self.start()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    @contextmanager
    def prepared(self):
        """Make the server ready to start. Afterwards, end its process and delete its data."""
        with tempfile.TemporaryDirectory(prefix="stream-bandit-") as directory:
            self.directory = Path(directory)
            try:
                self._prepare()
                yield
            finally:
                self.crash()

    @property
    def is_running(self):
        return self.process is not None and self.process.poll() is None

    def start(self):
        self.launch()
        self.wait_until_up()

    def launch(self):
        with (self.directory / "server.log").open("ab") as output:
            self.process = self._launch(stdin=subprocess.DEVNULL, stdout=output, stderr=output)

    def wait_until_up(self):
        log = self.directory / "server.log"
        deadline = time.monotonic() + PATIENCE_S
        while not self._answers():
            if not self.is_running or time.monotonic() > deadline:
                raise RuntimeError(f"{type(self).__name__} did not start:\n{log.read_text()[-4000:]}")
            time.sleep(0.1)

    def stop(self):
        self._end(self.stop_signal)

    def crash(self):
        self._end(self.crash_signal)

    def restart(self):
        self.stop()
        self.start()

    @contextmanager
    def down(self):
        self.crash()
        try:
            yield
        finally:
            self.start()

    def _end(self, signal_number):
        if self.process is not None:
            self.process.send_signal(signal_number)
            self.process.wait(PATIENCE_S)
