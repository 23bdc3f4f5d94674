"""A `stream-bandit` command in a process of its own, with what it prints in files."""

import multiprocessing
import os
import signal
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

from stream_bandit.cli import main
from tests.client import wait

# Forking from a loaded process saves seconds a command.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.preload"])
_POLLING = threading.Lock()  # An exit code can be read only once, and starting a process polls all the others.


def _become_command(arguments, environment, path, cold):
    for descriptor, file in ((1, path.with_suffix(".out")), (2, path)):
        os.dup2(os.open(file, os.O_WRONLY), descriptor)
    os.chdir(Path(__file__).parents[1])
    os.environ.clear()
    os.environ.update(environment, PGAPPNAME=path.stem)
    if cold:
        os.execv(sys.executable, [sys.executable, "-m", "stream_bandit", *arguments])
    sys.argv[1:] = arguments
    main()


class Process:
    """A `cold` one starts a new interpreter, as a user's does."""

    def __init__(self, arguments, environment, path, cold):
        self.name, self._path, self.may_exit = path.stem, path, False
        path.touch()
        path.with_suffix(".out").touch()
        self._process = _FORKS.Process(target=_become_command, args=(arguments, environment, path, cold), daemon=True)
        with _POLLING:
            self._process.start()
        self.pid = self._process.pid

    @property
    def exit_code(self):
        with _POLLING:
            return self._process.exitcode

    @property
    def log(self):
        return self._path.read_text()

    @property
    def output(self):
        return self._path.with_suffix(".out").read_text()

    def _signal(self, number):
        if self.exit_code is None:
            os.kill(self.pid, number)

    def finish(self, signal_number=0):
        self.may_exit = True
        self._signal(signal_number)
        wait(lambda: self.exit_code is not None, lambda: f"{self.name} to exit:\n{self.log[-3000:]}")
        return self.exit_code

    def stop(self):
        assert self.finish(signal.SIGTERM) == 0, self.log

    def crash(self):
        self.finish(signal.SIGKILL)

    def refusal(self):
        """The last line of a command that is expected to fail."""
        assert self.finish() > 0, self.log
        return self.log.splitlines()[-1]

    @contextmanager
    def frozen(self):
        self._signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._signal(signal.SIGCONT)
