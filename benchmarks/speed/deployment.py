"""One set of topics on real services, and the process that answers on them, watched from outside."""

import json
import os
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack, contextmanager
from itertools import cycle
from pathlib import Path

import numpy as np
import psutil
import sqlalchemy
from confluent_kafka import KafkaError, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, OffsetSpec

from benchmarks.speed import traffic
from stream_bandit.kafka.config import consumer_config, producer_config
from stream_bandit.kafka.topics import create_topics, largest_batch_bytes
from stream_bandit.service.partitioners import ids_to_key_by, partitions_for
from stream_bandit.settings import Settings
from stream_bandit.store import Store, tables
from stream_bandit.wire import Codec

ROOT = Path(__file__).parents[2]
QUIX_PYTHON = ROOT / ".cache" / "quix" / "bin" / "python"
PEERS = {"bare": "loops", "mabwiser": "loops", "quix-river": "quix", "quix-vowpal": "quix"}
PATIENCE_S = 600
_BY_KEY = -1


class Deployment(ExitStack):
    def __init__(self, services, shape, **settings):
        super().__init__()
        self.shape = shape
        self.given = {**services, "prefix": f"bench-{uuid.uuid4().hex[:8]}.", **shape.settings, **settings}
        self.settings = Settings(**self.given)
        self._admin = AdminClient({"bootstrap.servers": self.settings.brokers})
        quiet = {"linger.ms": 0, "delivery.report.only.error": True}
        self.producer = Producer(producer_config(self.settings) | quiet)
        self._database = sqlalchemy.create_engine(self.settings.database.replace("://", "+psycopg://", 1))

    def __enter__(self):
        self.callback(self._remove, create_topics(self.settings, self.shape.partitions))
        store = Store(self.settings.database, self.settings.prefix)
        store.migrate()
        store.close()
        self.publish_ads(self.shape.catalog())
        return self

    def _remove(self, topics):
        for deleted in self._admin.delete_topics(topics).values():
            deleted.result()
        with self._database.begin() as connection:
            for table in tables.metadata.sorted_tables:
                connection.execute(table.delete().where(table.c.deployment == self.settings.prefix))
        self._database.dispose()

    def publish_ads(self, ads):
        codec = Codec()
        self.send("catalog", [codec.encode_record("ad", ad) for ad in ads], [ad["ad_id"] for ad in ads])

    def send_fresh_requests(self):
        """One for each partition."""
        times = np.full(200 * self.shape.partitions, int(time.time() * 1000))
        records = traffic.requests(self.shape, np.random.default_rng(times[0]), times)
        partitions = partitions_for("murmur2", ids_to_key_by(records), self.shape.partitions)
        self.send_requests(records.take(np.unique(partitions, return_index=True)[1]))

    def send_requests(self, records, values=None):
        """Keys the requests as an ad server should, unless the shape is unkeyed."""
        keys = ids_to_key_by(records).to_pylist() if self.shape.keyed else None
        self.send("requests", values or Codec().encode("request", records), keys)

    def send(self, role, values, keys=None):
        """Waits until Kafka has the messages. Those without keys are dealt out over the partitions in turn."""
        topic = self.settings.topic(role)
        partitions = cycle([_BY_KEY] if keys else range(self.shape.partitions))
        for at, (value, key) in enumerate(zip(values, keys or cycle([None]), strict=False)):
            self.producer.produce(topic, value, key, next(partitions))
            if at % 50_000 == 49_999:
                self.producer.flush()
        self.producer.flush()

    def answered(self):
        """The number of decisions in each partition."""
        partitions = [TopicPartition(self.settings.topic("decisions"), p) for p in range(self.shape.partitions)]
        while True:
            ends = self._admin.list_offsets(dict.fromkeys(partitions, OffsetSpec.latest()))
            try:
                return [ends[partition].result().offset for partition in partitions]
            except KafkaException as error:
                if error.args[0].code() != KafkaError.NOT_LEADER_FOR_PARTITION:  # as just after a topic is made
                    raise

    def stored_bytes(self):
        """The size of this deployment's open impressions, evidence and state in the database."""
        columns = (tables.segments.c.data, tables.evidence.c.data, tables.checkpoints.c.state)
        with self._database.connect() as connection:
            sizes = (
                sqlalchemy.select(sqlalchemy.func.sum(sqlalchemy.func.octet_length(column))).where(
                    column.table.c.deployment == self.settings.prefix
                )
                for column in columns
            )
            return sum(connection.scalar(size) or 0 for size in sizes)

    def command(self, *arguments):
        flags = []
        for name, value in self.given.items():
            flag = f"--{name.replace('_', '-')}"
            if isinstance(value, dict):
                flags += [f"{flag}={key}={item}" for key, item in value.items()]
            else:
                flags.append(flag if value is True else f"{flag}={value}")
        return [sys.executable, "-m", "stream_bandit", *arguments, *flags]

    @contextmanager
    def running(self, contender):
        """`contender` is one of PEERS, or else the policy with which to run our worker."""
        command = self._peer_command(contender) if contender in PEERS else self.command("run", "--policy", contender)
        with tempfile.TemporaryFile("w+") as log:
            process = Process(command, log)
            try:
                yield process
            finally:
                process.kill()

    def _peer_command(self, peer):
        # The loops get the worker's own Kafka properties.
        consumer = consumer_config(self.settings) | {"auto.offset.reset": "earliest"}
        producer = producer_config(self.settings, largest_batch_bytes(self.settings)) | {
            "delivery.report.only.error": True
        }
        del consumer["logger"], producer["logger"]
        topics = {role: self.settings.topic(role) for role in ("requests", "clicks", "decisions")}
        job = {"peer": peer, "topics": topics, "ads": self.shape.ad_ids, "consumer": consumer, "producer": producer}
        python = QUIX_PYTHON if PEERS[peer] == "quix" else sys.executable
        return [python, "-m", f"benchmarks.speed.peers.{PEERS[peer]}", json.dumps(job)]


class Process:
    def __init__(self, command, log):
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        self._process = psutil.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=subprocess.STDOUT)
        self._log = log

    def cpu_s(self):
        """User and system time of all its threads."""
        return sum(self._process.cpu_times()[:2])

    def resident_bytes(self):
        return self._process.memory_info().rss

    def wait_until(self, condition, every_s=0.05):
        deadline = time.monotonic() + PATIENCE_S
        while not condition():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self._log.seek(0)
                raise RuntimeError(f"The process stopped or stalled:\n{self._log.read()[-4000:]}")
            time.sleep(every_s)

    def kill(self):
        if self._process.poll() is None:
            self._process.kill()
        self._process.wait()
