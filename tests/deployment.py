"""Real `stream-bandit` processes on topics and rows of their own, with a client to drive them."""

import json
import os
from contextlib import ExitStack, closing, contextmanager, suppress

import psycopg
from confluent_kafka import KafkaException, TopicPartition
from confluent_kafka.admin import NewPartitions, NewTopic

from stream_bandit.store import Store
from tests.client import PATIENCE_S, TOTALS, Client, wait
from tests.process import Process
from tests.services import Kafka, Postgres

# Short waits keep tests quick. With no deadline, a slow machine cannot make a request stale.
SETTINGS = {"window_s": 600, "deadline_s": 0, "checkpoint_s": 0.2}
QUICK_FAILOVER = {"session.timeout.ms": 2000, "heartbeat.interval.ms": 200}
USER_ID = "user-secret-71be"
SECRETS = (Kafka.password, Postgres.password, USER_ID)


def flags(settings):
    for name, value in settings.items():
        flag = "--" + name.replace("_", "-")
        if isinstance(value, dict):
            yield from (f"{flag}={key}={item}" for key, item in value.items())
        else:
            yield flag if value is True else f"{flag}={value}"


def books_in(status):
    return {
        "totals": {name: status["totals"][name] for name in TOTALS},
        "ads": {ad["ad_id"]: (ad["impressions"], ad["clicks"]) for ad in status["ads"] if ad["impressions"]},
    }


class Deployment:
    """Use it in a `with` block. On the way out, it checks that nothing printed a secret or a traceback."""

    def __init__(self, brokers, database, prefix, folder, ads="ABC", shards=2, cold=False, **settings):
        self.database, self.prefix, self.folder, self._ads, self._shards = database, prefix, folder, ads, shards
        self._settings = {**SETTINGS, **settings}
        self._environment = {name: value for name, value in os.environ.items() if "STREAM_BANDIT" not in name}
        for name, value in {"BROKERS": brokers, "DATABASE": database, "PREFIX": prefix}.items():
            self._environment[f"STREAM_BANDIT_{name}"] = value
        self.processes, self._cold = [], cold
        self.client = Client(brokers, prefix, self._settings["window_s"])
        self.client.on_wait = self.check_workers
        self.admin = self.client.admin
        self._store = Store(database, prefix)

    def __enter__(self):
        with ExitStack() as cleanup:
            cleanup.enter_context(closing(self._store))
            cleanup.enter_context(closing(self.client))
            if self._shards:
                self._store.migrate()
                sizes = {"catalog": 1, "dead-letters": 1, "clicks": self._shards + 1}
                self.create_topics({**sizes, "requests": self._shards, "decisions": self._shards})
                self.client.follow_decisions(range(self._shards))
                self.client.add_ads(self._ads)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_):
        with self._cleanup:
            for process in self.processes:
                process.crash()
        for process in self.processes:
            printed = process.log + process.output
            for text in (*SECRETS, "Traceback"):
                assert text not in printed, f"{process.name} printed {printed[printed.find(text) :][:3000]}"

    def create_topics(self, partitions):
        replicas = min(3, len(self.admin.list_topics(timeout=PATIENCE_S).brokers))
        config = {"min.insync.replicas": str(max(1, replicas - 1))}
        new = [NewTopic(self.prefix + role, count, replicas, config=config) for role, count in partitions.items()]
        for outcome in self.admin.create_topics(new).values():
            outcome.result()
        for role, count in partitions.items():
            self._await_partitions(role, count)

    def add_partitions(self, role, total):
        self.admin.create_partitions([NewPartitions(self.prefix + role, total)])[self.prefix + role].result()
        self._await_partitions(role, total)

    def delete_topic(self, role):
        self.admin.delete_topics([self.prefix + role])[self.prefix + role].result()
        self._await_partitions(role, 0)

    def _await_partitions(self, role, count):
        def ready():
            topic = self.admin.list_topics(timeout=PATIENCE_S).topics.get(self.prefix + role)
            with suppress(KafkaException):  # A new partition is listed a moment before it has a leader.
                sizes = [self.client.size_of(role, number) for number in (topic.partitions if topic else ())]
                return len(sizes) == count

        self.client.wait(ready, f"{count} partitions of {role}")

    def trim(self, role, first_kept, partition=0):
        """What retention does."""
        for outcome in self.admin.delete_records([TopicPartition(self.prefix + role, partition, first_kept)]).values():
            outcome.result()

    def start(self, *arguments, **settings):
        path = self.folder / f"{self.prefix}{len(self.processes)}.log"
        self.processes.append(Process([*map(str, arguments), *flags(settings)], self._environment, path, self._cold))
        return self.processes[-1]

    def command(self, *arguments, **settings):
        process = self.start(*arguments, **settings)
        assert process.finish() == 0, process.log
        return process.output

    def worker(self, kafka=(), quick_failover=True, **settings):
        properties = {**(QUICK_FAILOVER if quick_failover else {}), **dict(kafka)}
        return self.start("run", **{**self._settings, **settings}, kafka=properties)

    def status(self):
        """What `stream-bandit status --json` prints, without the cost of a process."""
        return self._store.status()

    def owners(self):
        return {shard["owner"] for shard in self.status()["shards"]}

    def check_workers(self):
        for process in self.processes:
            assert process.exit_code is None or process.may_exit, f"{process.name} exited:\n{process.log[-3000:]}"

    def wait(self, condition, what):
        self.client.wait(condition, what, poll_s=0.05)

    def reconcile(self):
        """Wait until the database holds exactly the client's books."""
        self.client.finish()
        books = self.client.books()
        self.wait(lambda: books_in(self.status()) == books, lambda: f"{books_in(self.status())} to become {books}")

    def audit(self):
        """Reconcile, stop every worker, and check that their last checkpoints leave the books as they were."""
        self.reconcile()
        for process in self.processes:
            if not process.may_exit:
                process.stop()
        assert books_in(json.loads(self.command("status", "--json"))) == self.client.books()

    @contextmanager
    def checkpoint_held_midway(self, cause=lambda: None):
        """Yields the worker whose checkpoint has written its offsets and evidence, and now waits to add its totals."""
        blocked = "SELECT application_name FROM pg_stat_activity WHERE %s = ANY(pg_blocking_pids(pid))"
        with (
            closing(psycopg.connect(self.database)) as holder,
            closing(psycopg.connect(self.database, autocommit=True)) as watcher,
        ):
            holder.execute(
                "SELECT FROM bandit_totals WHERE deployment = %s AND name = 'requests' FOR UPDATE", [self.prefix]
            )
            cause()
            [name] = wait(lambda: watcher.execute(blocked, [holder.info.backend_pid]).fetchone(), "a checkpoint")
            yield next(process for process in self.processes if process.name == name)
