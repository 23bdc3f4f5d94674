"""Apache Kafka from Maven Central, in KRaft mode: a single broker, or a cluster of three."""

import fcntl
import hashlib
import subprocess
import time
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

from confluent_kafka import ElectionType, KafkaException, TopicCollection
from confluent_kafka.admin import (
    AclBinding,
    AclBindingFilter,
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
)

from tests.services.server import HOST, PATIENCE_S, Server, free_ports, program, run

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


def configure_topic(brokers, topic, settings):
    """Change a topic's settings, and wait until a broker shows them."""
    admin, wanted = AdminClient({"bootstrap.servers": brokers}), {name: str(to) for name, to in settings.items()}
    entries = [ConfigEntry(*item, incremental_operation=AlterConfigOpType.SET) for item in wanted.items()]
    [change] = admin.incremental_alter_configs([ConfigResource("topic", topic, incremental_configs=entries)]).values()
    change.result()
    while True:
        [shown] = admin.describe_configs([ConfigResource("topic", topic)]).values()
        if all(shown.result()[name].value == value for name, value in wanted.items()):
            return


class Node(Server):
    """One process that is both a broker and a controller."""

    def __init__(self, node_id, heap_mb):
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
        self.id = node_id
        self.brokers, self.controller_address = (f"{HOST}:{port}" for port in free_ports(2))
        self.cluster_id, self.quorum = uuid.uuid4().hex[:22], [self]

    def _properties(self):
        replicas = len(self.quorum)
        return {
            "process.roles": "broker,controller",
            "node.id": self.id,
            "controller.quorum.voters": ",".join(f"{node.id}@{node.controller_address}" for node in self.quorum),
            "controller.listener.names": "CONTROLLER",
            "listeners": f"PLAINTEXT://{self.brokers},CONTROLLER://{self.controller_address}",
            "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL,CONTROLLER:PLAINTEXT",
            "log.dirs": self.directory / "data",
            "auto.create.topics.enable": "false",
            "offsets.topic.num.partitions": replicas,
            "offsets.topic.replication.factor": replicas,
            "transaction.state.log.num.partitions": 1,
            "transaction.state.log.replication.factor": replicas,
            "transaction.state.log.min.isr": 1,
            "log.cleaner.dedupe.buffer.size": 8 << 20,
            # Short waits, so that groups form and a crashed broker is let back in quickly.
            "group.initial.rebalance.delay.ms": 0,
            "group.min.session.timeout.ms": 1000,
            "broker.heartbeat.interval.ms": 500,
            "broker.session.timeout.ms": 6000,
        }

    def _prepare(self):
        self._config = self.directory / "server.properties"
        self._config.write_text("".join(f"{name}={value}\n" for name, value in self._properties().items()))
        run(*self._java, "kafka.tools.StorageTool", "format", "-t", self.cluster_id, "-c", self._config)

    def _launch(self, **output):
        return subprocess.Popen([*self._java, "kafka.Kafka", self._config], cwd=self.directory, **output)

    def _answers(self):
        metadata = self.metadata()
        return bool(metadata) and self.id in metadata.brokers and all(p.leader != -1 for p in partitions_in(metadata))

    def admin(self):
        """A new client, which has no out-of-date idea of the cluster."""
        return AdminClient({"bootstrap.servers": self.brokers, "log_level": 0})

    def metadata(self):
        """The brokers and topics as this node sees them, or None if it does not answer."""
        try:
            return self.admin().list_topics(timeout=1)
        except KafkaException:
            return None


def partitions_in(metadata):
    return [partition for topic in metadata.topics.values() for partition in topic.partitions.values()]


class Kafka(Node):
    """A cluster of one. Its second listener is behind SASL and TLS, and ACLs apply to that listener's user."""

    password = "broker-secret-9d27"

    def __init__(self, heap_mb=512):
        super().__init__(1, heap_mb)
        self.secure_brokers = f"{HOST}:{free_ports(1)[0]}"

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

    @contextmanager
    def denying(self, operation, topic):
        """Take one right on a topic, such as "WRITE", away from the user of `secure_brokers`."""
        admin, on_topic = self.admin(), ("TOPIC", topic, "LITERAL", "User:bandit", "*")
        # Once a topic has any ACL, only what an ACL allows is allowed.
        rules = [AclBinding(*on_topic, "ALL", "ALLOW"), AclBinding(*on_topic, operation, "DENY")]
        for created in admin.create_acls(rules).values():
            created.result()
        while len(admin.describe_acls(AclBindingFilter(*on_topic, "ANY", "ANY")).result()) < len(rules):
            time.sleep(0.05)
        try:
            yield
        finally:
            for deleted in admin.delete_acls([AclBindingFilter(*on_topic, "ANY", "ANY")]).values():
                deleted.result()

    def _properties(self):
        plain, login = super()._properties(), "org.apache.kafka.common.security.plain.PlainLoginModule"
        return plain | {
            "listeners": f"{plain['listeners']},SASL_SSL://{self.secure_brokers}",
            "sasl.enabled.mechanisms": "PLAIN",
            "listener.name.sasl_ssl.plain.sasl.jaas.config": f'{login} required user_bandit="{self.password}";',
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": self.directory / "keystore.pem",
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:ANONYMOUS",
            "allow.everyone.if.no.acl.found": "true",
        }

    def _prepare(self):
        key, certificate = self.directory / "key.pem", self.directory / "certificate.pem"
        request = f"req -x509 -newkey rsa:2048 -nodes -subj /CN={HOST} -addext subjectAltName=IP:{HOST}"
        run(program("openssl", "openssl"), *request.split(), "-keyout", key, "-out", certificate)
        (self.directory / "keystore.pem").write_text(key.read_text() + certificate.read_text())
        super()._prepare()


class KafkaCluster:
    """Three nodes, for use in a `with` block. Any one of `nodes` may be crashed or stopped, and started again.

    As in Kafka's own defaults, a topic gets one replica unless its creator asks for more.
    """

    def __init__(self, heap_mb=256):
        self.nodes = [Node(node_id, heap_mb) for node_id in (1, 2, 3)]
        for node in self.nodes:
            node.cluster_id, node.quorum = self.nodes[0].cluster_id, self.nodes
        self.brokers = ",".join(node.brokers for node in self.nodes)

    def __enter__(self):
        with ExitStack() as cleanup:
            for node in self.nodes:
                cleanup.enter_context(node.prepared())
            self.heal()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def heal(self):
        """Start the nodes that are down, and wait until the cluster can afford to lose one again."""
        stopped = [node for node in self.nodes if not node.is_running]
        for node in stopped:
            node.launch()
        for node in stopped:
            node.wait_until_up()
        deadline = time.monotonic() + PATIENCE_S
        while not self.is_in_sync():
            assert time.monotonic() < deadline, "Kafka's replicas did not catch up"
            time.sleep(0.1)

    def leader_of(self, topic, partition=0):
        described = self._describe(lambda admin: admin.describe_topics(TopicCollection([topic]), request_timeout=5))
        return self.nodes[described.partitions[partition].leader.id - 1]

    def coordinator_of(self, group):
        described = self._describe(lambda admin: admin.describe_consumer_groups([group], request_timeout=5))
        return self.nodes[described.coordinator.id - 1]

    def _describe(self, request):
        """Asks again while a new topic or coordinator is still loading."""
        deadline = time.monotonic() + PATIENCE_S
        while True:
            admin = self._running()[0].admin()
            [answer] = request(admin).values()
            if answer.exception() is None or time.monotonic() > deadline:
                return answer.result()
            time.sleep(0.1)

    def has_leaders(self, without=None):
        """Whether a running node leads every replicated partition. `without` is one that hangs or is stopping."""
        running = [node for node in self._running() if node is not without]
        metadata, ids = running[0].metadata(), {node.id for node in running}
        return bool(metadata) and all(p.leader in ids for p in partitions_in(metadata) if len(p.replicas) > 1)

    def restore_leaders(self):
        """Spread the leaders over the nodes again, as Kafka does by itself every five minutes."""
        admin = self._running()[0].admin()
        admin.elect_leaders(ElectionType.PREFERRED).result()

    def is_in_sync(self):
        """Whether every node is in the cluster, and every replica has caught up."""
        return all(
            metadata
            and len(metadata.brokers) == len(self.nodes)
            and all(p.leader != -1 and len(p.isrs) == len(p.replicas) for p in partitions_in(metadata))
            for metadata in map(Node.metadata, self.nodes)
        )

    def _running(self):
        return [node for node in self.nodes if node.is_running]
