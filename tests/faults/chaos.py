"""Faults in a seeded order, under steady load, then an audit of the books."""

import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.client import Users, wait
from tests.deployment import USER_ID

RATES = {"A": 0.02, "B": 0.05, "C": 0.1, "D": 0.08}
# Clicks take up to 3 s, so some are late.
SITE = {"ads": RATES, "shards": 4, "window_s": 2, "checkpoint_s": 0.5}
_MOST_WORKERS = 3


class Chaos:
    """Each public method but `run` is a fault. They run on one thread while the client works on another."""

    WORKER_FAULTS = ("kill", "kill_in_checkpoint", "freeze", "join", "leave")
    SERVER_FAULTS = ("restart_broker", "crash_broker", "crash_database")

    def __init__(self, site, kafka, postgres, seed, database_outage_s):
        self._site, self._kafka, self._postgres = site, kafka, postgres
        self._luck, self._database_outage_s = random.Random(seed), database_outage_s
        self._abandoned = threading.Event()
        self._workers = [site.worker(), site.worker()]

    def run(self, faults, least_requests, per_second, report=lambda line: None):
        client = self._site.client
        client.users = Users(lambda decision: RATES[decision.ad_id], delay_s=0.5, sloppy=0.2)
        client.ask(100)
        self._site.reconcile()
        with ThreadPoolExecutor(1) as thread:
            injecting, start = thread.submit(self._inject, faults, report), time.monotonic()
            try:
                while not injecting.done() or (client.sent < least_requests and not injecting.exception()):
                    due = int((time.monotonic() - start) * per_second) - client.sent
                    client.request(due, context={"geo": "de"})
                    client.request(user_id=USER_ID)
                    client.poll(0.02)
                    self._site.check_workers()
            finally:
                self._abandoned.set()
            injecting.result()
        self._site.audit()

    def _inject(self, faults, report):
        client = self._site.client
        for number, fault in enumerate(faults, 1):
            # Often the last fault has not been recovered from yet. A backlog is not left to grow without end.
            self._sleep(0, 3)
            if number % 3 == 0:
                self._await_progress()
            if self._abandoned.is_set():
                return
            report(f"{number:3} {fault:18} {client.sent:9,} requests, {len(client.unanswered):,} waiting")
            getattr(self, fault)()

    def _sleep(self, least_s, most_s):
        self._abandoned.wait(self._luck.uniform(least_s, most_s))

    def _await_progress(self):
        waiting = self._site.client.unanswered.copy()
        self._until(lambda: waiting.isdisjoint(self._site.client.unanswered.copy()), "the backlog to be answered")

    def _until(self, condition, what):
        wait(lambda: self._abandoned.is_set() or condition(), what)

    def _await_start_up(self):
        """A worker that cannot reach its servers as it starts says so and exits, as it should."""
        self._until(lambda: all(worker.log for worker in self._workers), "workers to start")

    def _replace(self, worker):
        worker.crash()
        self._workers[self._workers.index(worker)] = self._site.worker()

    def kill(self):
        self._replace(self._luck.choice(self._workers))

    def kill_in_checkpoint(self):
        with self._site.checkpoint_held_midway() as worker:
            self._replace(worker)

    def freeze(self):
        self._await_start_up()
        with self._luck.choice(self._workers).frozen():
            self._sleep(2.5, 7)

    def join(self):
        if len(self._workers) == _MOST_WORKERS:
            self.leave()
        self._workers.append(self._site.worker())

    def leave(self):
        if len(self._workers) == 1:
            self.join()
        self._await_start_up()
        worker = self._workers.pop(self._luck.randrange(len(self._workers)))
        # In the wake of another fault a last checkpoint may be impossible. The worker must then say so.
        assert worker.finish(signal.SIGTERM) == 0 or "without a last checkpoint" in worker.refusal(), worker.log[-3000:]

    def restart_broker(self):
        self._await_start_up()
        self._kafka.restart()

    def crash_broker(self):
        self._await_start_up()
        with self._kafka.down():
            self._sleep(0, 3)

    def crash_database(self):
        self._await_start_up()
        with self._postgres.down():
            self._sleep(self._database_outage_s, self._database_outage_s)
        self._database_outage_s = min(self._database_outage_s, 3)
