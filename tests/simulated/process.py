"""A real worker and a real store, with threads, time and the network under a test's control."""

from concurrent.futures import Executor, Future

from stream_bandit.service.worker import Worker
from stream_bandit.store import StoreUnavailable
from tests.simulated.broker import Broker


class Crash(BaseException):
    pass


class _Job(Future):
    def __init__(self, call):
        super().__init__()
        self._call = call

    def run(self):
        if not self.done():
            try:
                self.set_result(self._call())
            except Exception as error:
                self.set_exception(error)

    def result(self, timeout=None):
        self.run()
        return super().result()

    def exception(self, timeout=None):
        self.run()
        return super().exception()


class Background(Executor):
    """A job runs when told to, or when the worker waits for it."""

    def __init__(self):
        self.jobs = []

    def submit(self, function, /, *arguments):
        self.jobs.append(_Job(lambda: function(*arguments)))
        return self.jobs[-1]

    def run(self, at=None):
        for job in self.jobs if at is None else self.jobs[at : at + 1]:
            job.run()
        self.jobs = [job for job in self.jobs if not job.done()]


class FlakyStore:
    def __init__(self, store):
        self._store = store
        self.is_up = True
        self.replies_to_lose = 0

    def __getattr__(self, name):
        def call(*arguments):
            if not self.is_up:
                raise StoreUnavailable("The database is down.")
            result = getattr(self._store, name)(*arguments)
            if name in ("save", "claim") and self.replies_to_lose:
                self.replies_to_lose -= 1
                raise StoreUnavailable("The connection broke after the commit.")
            return result

        return call


class Process:
    def __init__(self, settings, cluster, store):
        self.broker, self.background = Broker(cluster), Background()
        self.worker = Worker(settings, self.broker, store, cluster.clock, self.background)

    def step(self):
        """One step in which nothing is held up."""
        self.worker.step()
        self.broker.deliver()
        self.background.run()

    def crash_after(self, calls):
        def count_down():
            nonlocal calls
            if (calls := calls - 1) < 0:
                raise Crash

        self.broker.on_call = count_down
