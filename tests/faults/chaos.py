"""Faults in a seeded order, under steady load, then an audit of the books."""

import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.alarms import alarms, still_raised
from tests.client import wait
from tests.faults.market import Market

# Clicks take up to 3 s, so some are late. Alarms are reviewed with each summary.
SITE = {"ads": (), "shards": 4, "window_s": 2, "checkpoint_s": 0.5, "summary_s": 1}
_MOST_WORKERS = 3
_DEADLINE_S = 10  # A request that waits longer would get no ad under the default settings.
_EXPECTED_ALARMS = {"crash_database": "database_unavailable", "fail_over_database": "database_rewound"}


def _about_service(names):
    """The run's clicks are late and sloppy on purpose, so alarms about them prove nothing."""
    return {name for name in names if name not in ("clicks_late", "clicks_unmatched", "clicks_stopped")}


class Chaos:
    """Each public method but `run` is a fault. They run on one thread while the client works on another."""

    WORKER_FAULTS = ("kill", "kill_in_checkpoint", "freeze", "join", "leave")
    SERVER_FAULTS = ("lose_leader", "lose_coordinator", "rolling_restart", "crash_database", "fail_over_database")

    def __init__(self, site, cluster, postgres, seed, per_second, database_outage_s):
        self._site, self._cluster, self._postgres = site, cluster, postgres
        self._luck, self._per_second, self._database_outage_s = random.Random(seed), per_second, database_outage_s
        self._market = Market(site.client, per_second, seed)
        self._abandoned = threading.Event()
        self._workers = [self._new_worker(), self._new_worker()]
        self._report = lambda line: None
        self.worst_waits_s = {}  # for an answer, by kind of fault

    def run(self, rounds, least_requests=0, report=lambda line: None):
        """Each round is a list of faults. Its later ones strike before the workers have recovered from the first."""
        client, market, self._report = self._site.client, self._market, report
        client.ask(100)
        self._site.reconcile()
        with ThreadPoolExecutor(1) as thread:
            injecting, start, before = thread.submit(self._inject, rounds), time.monotonic(), client.sent
            try:
                while not injecting.done() or (client.sent < least_requests and not injecting.exception()):
                    market.send(before + int((time.monotonic() - start) * self._per_second) - client.sent)
                    client.poll(0.02)
                    self._site.check_workers()
            finally:
                self._abandoned.set()
            injecting.result()
        self._site.audit()
        market.audit(self._site.status())

    def _inject(self, rounds):
        self._await_recovery()
        for number, faults in enumerate(rounds, 1):
            if not self._abandoned.is_set():
                self._report(f"{number:3} {', then '.join(faults)}, after {self._site.client.sent:,} requests")
                self._play(faults)
        self._until(lambda: not self._market.unfilled(), lambda: f"the limits of {self._market.unfilled()} to fill")

    def _play(self, faults):
        client, kind = self._site.client, faults[0] if len(faults) == 1 else "two at once"
        seen = {process: len(alarms(process.log)) for process in self._workers}
        earlier = len(self._site.processes)
        self._market.add_limited_ad(seconds=self._luck.uniform(2, 10))
        client.worst_wait_ms = 0
        for fault in faults:
            self._sleep(0, 3)
            getattr(self, fault)()
        self._await_recovery()
        if self._abandoned.is_set():
            return
        self._market.check_limits()

        wait_s = client.worst_wait_ms / 1000
        self.worst_waits_s[kind] = max(wait_s, self.worst_waits_s.get(kind, 0))
        seen |= dict.fromkeys(self._site.processes[earlier:], 0)
        changes = [change for process, count in seen.items() for change in alarms(process.log)[count:]]
        raised = _about_service(change[1:] for change in changes if change.startswith("+"))
        self._report(f"      the worst wait was {wait_s:.1f} s; alarms: {', '.join(sorted(raised)) or 'none'}")
        assert raised or wait_s <= _DEADLINE_S, f"Requests waited {wait_s} s during {faults}, and no alarm was raised"
        if expected := _EXPECTED_ALARMS.get(kind):
            assert expected in raised, f"{kind} raised {raised}, without {expected}"

    def _await_recovery(self):
        """Wait until the workers have joined, the backlog is answered, and every alarm about the service is cleared."""

        def raised():
            return {
                worker.name: names for worker in self._workers if (names := _about_service(still_raised(worker.log)))
            }

        self._until(lambda: all('"started"' in worker.log for worker in self._workers), "workers to warm up")
        self._sleep(2, 2)
        self._await_backlog()
        self._sleep(1.5, 1.5)  # The alarm for a slow backlog comes with the next summary.
        self._until(lambda: not raised(), lambda: f"alarms to clear: {raised()}")
        self._await_backlog()

    def _await_backlog(self):
        waiting = self._site.client.unanswered.copy()
        self._until(lambda: waiting.isdisjoint(self._site.client.unanswered.copy()), "the backlog to be answered")

    def _await_start_up(self):
        """A worker that cannot reach its servers as it starts says so and exits, as it should."""
        self._until(lambda: all(worker.log for worker in self._workers), "workers to start")

    def _sleep(self, least_s, most_s):
        self._abandoned.wait(self._luck.uniform(least_s, most_s))

    def _until(self, condition, what):
        wait(lambda: self._abandoned.is_set() or condition(), what, lambda: time.sleep(0.2))

    def _new_worker(self):
        return self._site.worker(quick_failover=False)  # The waits are then those of the default settings.

    def _replace(self, worker):
        worker.crash()
        self._workers[self._workers.index(worker)] = self._new_worker()

    def kill(self):
        self._replace(self._luck.choice(self._workers))

    def kill_in_checkpoint(self):
        with self._site.checkpoint_held_midway() as worker:
            self._replace(worker)

    def freeze(self):
        """Most freezes outlast the worker's 6 s session."""
        self._await_start_up()
        with self._luck.choice(self._workers).frozen():
            self._sleep(5, 10)

    def join(self):
        if len(self._workers) == _MOST_WORKERS:
            self.leave()
        self._workers.append(self._new_worker())

    def leave(self):
        if len(self._workers) == 1:
            self.join()
        self._await_start_up()
        worker = self._workers.pop(self._luck.randrange(len(self._workers)))
        # In the wake of another fault a last checkpoint may be impossible. The worker must then say so.
        assert worker.finish(signal.SIGTERM) == 0 or "without a last checkpoint" in worker.refusal(), worker.log[-3000:]

    def lose_leader(self):
        role = self._luck.choice(["requests", "decisions"])
        self._lose(self._cluster.leader_of(self._site.prefix + role, self._luck.randrange(SITE["shards"])))

    def lose_coordinator(self):
        self._lose(self._cluster.coordinator_of(self._site.prefix + "workers"))

    def _lose(self, broker):
        """The broker stays dead until the workers are serving without it."""
        self._await_start_up()
        broker.crash()
        self._until(self._cluster.has_leaders, "new leaders")
        elected_at = time.monotonic()
        self._await_backlog()
        late_s, kind = time.monotonic() - elected_at, "a lost broker, once Kafka had new leaders"
        self.worst_waits_s[kind] = max(late_s, self.worst_waits_s.get(kind, 0))
        self._report(f"      the backlog was answered {late_s:.1f} s after Kafka had new leaders")
        self._sleep(0, 3)
        self._cluster.heal()
        self._cluster.restore_leaders()

    def rolling_restart(self):
        self._await_start_up()
        for broker in self._cluster.nodes:
            broker.stop()
            self._cluster.heal()
        self._cluster.restore_leaders()

    def crash_database(self):
        self._await_start_up()
        with self._postgres.down():
            self._sleep(self._database_outage_s, self._database_outage_s)
        self._database_outage_s = min(self._database_outage_s, 3)

    def fail_over_database(self):
        """A replica is promoted without the last few seconds' checkpoints."""
        with self._postgres.replica() as replica:
            replica.fall_behind()
            stored = self._site.status()["totals"]["requests"]
            self._until(lambda: self._site.status()["totals"]["requests"] > stored, "a checkpoint to lose")
            self._sleep(1, 4)
            self._await_start_up()
            replica.take_over()
