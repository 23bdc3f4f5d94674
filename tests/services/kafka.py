"""Apache Kafka from Maven Central, as one KRaft node with a plain listener and one behind SASL and TLS."""

import fcntl
import hashlib
import subprocess
import uuid
from pathlib import Path

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient

from tests.services.server import HOST, Server, free_ports, program, run

POM = Path(__file__).with_name("pom.xml")
CACHE = Path(__file__).parents[2] / ".cache"


def broker_jars():
    jars = CACHE / f"kafka-{hashlib.sha256(POM.read_bytes()).hexdigest()[:12]}"
    complete = jars / "complete"
    jars.mkdir(parents=True, exist_ok=True)
    with (jars / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Tests may run in several processes.
        if not complete.exists():
            goal = "org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy-dependencies"
            run(program("mvn", "maven"), "--batch-mode", "--quiet", "--file", POM, goal, f"-DoutputDirectory={jars}")
            complete.touch()
    return jars


class Kafka(Server):
    password = "broker-secret-9d27"

    def __init__(self, heap_mb=512):
        self._java = [
            program("java", "default-jre-headless"),
            f"-Xmx{heap_mb}m",
            # The quick compiler and the simple collector leave a small machine's cores to the workers.
            "-XX:TieredStopAtLevel=1",
            "-XX:+UseSerialGC",
            "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
            "-cp",
            f"{broker_jars()}/*",
        ]
        self.brokers, self.secure_brokers, self._controller = (f"{HOST}:{port}" for port in free_ports(3))

    @property
    def credentials(self):
        """The librdkafka properties that `secure_brokers` asks for."""
        return {
            "security.protocol": "SASL_SSL",
            "sasl.mechanism": "PLAIN",
            "sasl.username": "bandit",
            "sasl.password": self.password,
            "ssl.ca.location": str(self.directory / "certificate.pem"),
        }

    def _properties(self):
        login = "org.apache.kafka.common.security.plain.PlainLoginModule"
        return {
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.quorum.voters": f"1@{self._controller}",
            "controller.listener.names": "CONTROLLER",
            "listeners": f"PLAINTEXT://{self.brokers},SASL_SSL://{self.secure_brokers},CONTROLLER://{self._controller}",
            "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL,CONTROLLER:PLAINTEXT",
            "sasl.enabled.mechanisms": "PLAIN",
            "listener.name.sasl_ssl.plain.sasl.jaas.config": f'{login} required user_bandit="{self.password}";',
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": self.directory / "keystore.pem",
            "log.dirs": self.directory / "data",
            "auto.create.topics.enable": "false",
            "offsets.topic.num.partitions": 1,
            "offsets.topic.replication.factor": 1,
            "transaction.state.log.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "log.cleaner.dedupe.buffer.size": 8 << 20,
            # Short waits, so that groups form and a crashed broker is let back in quickly.
            "group.initial.rebalance.delay.ms": 0,
            "group.min.session.timeout.ms": 1000,
            "broker.heartbeat.interval.ms": 500,
            "broker.session.timeout.ms": 6000,
        }

    def _prepare(self):
        key, certificate = self.directory / "key.pem", self.directory / "certificate.pem"
        request = f"req -x509 -newkey rsa:2048 -nodes -subj /CN={HOST} -addext subjectAltName=IP:{HOST}"
        run(program("openssl", "openssl"), *request.split(), "-keyout", key, "-out", certificate)
        (self.directory / "keystore.pem").write_text(key.read_text() + certificate.read_text())
        self._config = self.directory / "server.properties"
        self._config.write_text("".join(f"{name}={value}\n" for name, value in self._properties().items()))
        run(*self._java, "kafka.tools.StorageTool", "format", "-t", uuid.uuid4().hex[:22], "-c", self._config)

    def _launch(self, **output):
        return subprocess.Popen([*self._java, "kafka.Kafka", self._config], cwd=self.directory, **output)

    def _answers(self):
        admin = AdminClient({"bootstrap.servers": self.brokers, "log_level": 0})
        try:
            metadata = admin.list_topics(timeout=1)
        except KafkaException:
            return False
        leaders = [partition.leader for topic in metadata.topics.values() for partition in topic.partitions.values()]
        return bool(metadata.brokers) and -1 not in leaders
