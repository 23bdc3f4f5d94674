"""Checks that the topics exist, fit together and have safe settings, and creates the missing ones."""

import logging
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import AdminClient, ConfigResource  # type: ignore[attr-defined]
from confluent_kafka.cimpl import NewTopic

from stream_bandit import limits
from stream_bandit.errors import StreamBanditError
from stream_bandit.kafka.config import admin_config
from stream_bandit.settings import Role, Settings

TIMEOUT_S = 5
DEFAULT_PARTITIONS = 4
_CREATE_TIMEOUT_S = 30
_REPLICAS = 3
_LARGEST_BATCH_BYTES = 1_000_000  # This is librdkafka's default, just under Kafka's default limit.
_ROOM_FOR_ONE_MESSAGE = limits.MAX_MESSAGE_BYTES + 4096  # This includes what a decision or a dead letter adds.
# A replay needs the catalog as it was, so neither time nor compaction may remove a record.
_KEEP_EVERYTHING = {"cleanup.policy": "delete", "retention.ms": "-1", "retention.bytes": "-1"}
_WRITTEN_BY_WORKERS = ("requests", "decisions", "replies", "dead-letters")
_CONFIGS = {"catalog": _KEEP_EVERYTHING, "replies": {"retention.ms": "3600000"}}


class Risk(NamedTuple):
    """A setting of an existing topic that can break a guarantee."""

    topic: str
    problem: str
    fix: str


class Cluster:
    """An admin client that reports connection failures as one error, and keeps them out of the log."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._last_error = "no answer"
        config = admin_config(settings)
        config["logger"] = self
        self.admin = AdminClient(config)

    def log(self, level: int, _template: str, _facility: str, _client: str, message: str) -> None:
        if level >= logging.ERROR or "Disconnected" in message:
            self._last_error = message.partition("]: ")[2] or message

    def metadata(self) -> Any:
        try:
            # This asks for all topics, since asking for one by name can make a broker create it.
            return self.admin.list_topics(timeout=TIMEOUT_S)
        except KafkaException:
            self.admin.poll(0)
            raise StreamBanditError(
                f"Cannot reach Kafka at {self._settings.brokers}: {self._last_error}. "
                "Check --brokers, and any security properties given with --kafka."
            ) from None

    def partitions(self) -> dict[Role, int]:
        """Return the partition count of each of our topics that exists."""
        topics = self.metadata().topics
        found = {role: topics.get(self._settings.topic(role)) for role in self._settings.roles()}
        return {role: len(topic.partitions) for role, topic in found.items() if topic and topic.partitions}

    def configs(self, topics: Iterable[str]) -> dict[str, dict[str, str] | KafkaError]:
        """Return each topic's settings, or the reason why Kafka does not show them."""
        resources = [ConfigResource("topic", topic) for topic in topics]
        answers: Any = self.admin.describe_configs(resources, request_timeout=TIMEOUT_S) if resources else {}
        configs: dict[str, dict[str, str] | KafkaError] = {}
        for resource, answer in answers.items():
            try:
                entries = answer.result().values()
                configs[resource.name] = {entry.name: entry.value for entry in entries if entry.value is not None}
            except KafkaException as error:
                configs[resource.name] = error.args[0]
        return configs


def check_topics(settings: Settings, *roles: Role) -> dict[Role, int]:
    """Return the partition counts of these topics (by default all in use). Raise if any is missing or unfit."""
    counts = Cluster(settings).partitions()
    wanted = roles or settings.roles()
    if missing := [settings.topic(role) for role in wanted if role not in counts]:
        raise StreamBanditError(
            f"Missing topic{'s' * (len(missing) > 1)}: {', '.join(missing)}. "
            "Run `stream-bandit init` with the same settings, or check --prefix and the right to describe topics."
        )
    counts = {role: counts[role] for role in wanted}
    _check_partition_counts(settings, counts)
    return counts


def create_topics(settings: Settings, partitions: int | None = None, replication: int | None = None) -> list[str]:
    """Create the missing topics and return their names. Those that exist are only looked at."""
    cluster = Cluster(settings)
    existing = cluster.partitions()
    shards = existing.get("requests") or partitions or existing.get("decisions") or DEFAULT_PARTITIONS
    sizes = {"catalog": 1, "dead-letters": 1, "requests": shards, "decisions": shards}
    missing = {role: sizes.get(role, partitions or shards) for role in settings.roles() if role not in existing}
    _check_partition_counts(settings, existing | missing)
    if not missing:
        return []
    replicas = replication or min(_REPLICAS, len(cluster.metadata().brokers))
    # With two replicas, requiring both would stop all writes whenever one broker is down.
    safe = {"cleanup.policy": "delete"} | ({"min.insync.replicas": "2"} if replicas >= _REPLICAS else {})
    new = [
        NewTopic(settings.topic(role), size, replicas, config=safe | _CONFIGS.get(role, {}))
        for role, size in missing.items()
    ]
    created = []
    for name, future in cluster.admin.create_topics(new, request_timeout=_CREATE_TIMEOUT_S).items():
        try:
            future.result()
            created.append(name)
        except KafkaException as error:
            if error.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:  # Another `init` may have been quicker.
                raise StreamBanditError(f"Cannot create the topic {name}: {error.args[0].str()}") from None
    # A broker's metadata trails the controller's answer, and the next command must find the topics.
    deadline = time.monotonic() + _CREATE_TIMEOUT_S
    while not missing.keys() <= cluster.partitions().keys() and time.monotonic() < deadline:
        time.sleep(0.1)
    return created


def largest_batch_bytes(settings: Settings) -> int | None:
    """Return the size of the largest batch that every topic a worker writes to accepts, if Kafka shows their limits."""
    written = [settings.topic(role) for role in settings.roles() if role in _WRITTEN_BY_WORKERS]
    sizes = [_LARGEST_BATCH_BYTES]
    for config in Cluster(settings).configs(written).values():
        if isinstance(config, KafkaError) or "max.message.bytes" not in config:
            return None
        sizes.append(int(config["max.message.bytes"]))
    return max(1, min(sizes))


def find_risks(settings: Settings) -> list[Risk]:
    """List the settings of existing topics that can break a guarantee. None of them stops a worker from running."""
    cluster = Cluster(settings)
    metadata = cluster.metadata()
    roles = {settings.topic(role): role for role in settings.roles() if settings.topic(role) in metadata.topics}
    risks = []
    for topic, answer in cluster.configs(roles).items():
        config = answer if isinstance(answer, dict) else {}
        if isinstance(answer, KafkaError):
            problem = f"could not be checked for unsafe settings ({answer.str()})"
            risks.append(Risk(topic, problem, "Allow DescribeConfigs on it, or check its settings by hand"))
        replicas = min((len(each.replicas) for each in metadata.topics[topic].partitions.values()), default=_REPLICAS)
        risks += [Risk(topic, *found) for found in _risks_of(roles[topic], config, replicas, len(metadata.brokers))]
    return risks


def _risks_of(role: Role, config: Mapping[str, str], replicas: int, brokers: int) -> Iterator[tuple[str, str]]:
    """Yield each problem with its fix. A setting that Kafka does not show counts as safe."""
    if replicas < min(_REPLICAS, brokers):
        problem = f"has a replication factor of {replicas} on {brokers} brokers, so losing a broker can lose records"
        yield problem, f"Give it {min(_REPLICAS, brokers)} replicas with kafka-reassign-partitions"
    in_sync = int(config.get("min.insync.replicas", 0))
    if in_sync >= replicas > 1:
        problem = f"needs all of its {replicas} replicas in sync, so losing a broker stops all writes"
        yield problem, f"Give it {_REPLICAS} replicas and set min.insync.replicas=2"
    if role == "replies":  # Replies are of use only for a moment, and nothing is rebuilt from them.
        return
    if in_sync == 1 and replicas >= _REPLICAS:
        yield "has min.insync.replicas=1, so an acknowledged record can be lost with one broker", "Set it to 2"
    if replicas > 1 and config.get("unclean.leader.election.enable") == "true":
        problem = "has unclean.leader.election.enable=true, so a failover can lose acknowledged records"
        yield problem, "Set it to false"
    if "compact" in config.get("cleanup.policy", ""):
        lost = "backtests lose earlier versions of ads" if role == "catalog" else "records that share a key are lost"
        yield f"is compacted, so {lost}", "Set cleanup.policy=delete"
    most = int(config.get("max.message.bytes", _ROOM_FOR_ONE_MESSAGE))
    if role in ("decisions", "dead-letters") and most < _ROOM_FOR_ONE_MESSAGE:
        lost = "the largest requests get no decision" if role == "decisions" else "large messages are not kept"
        yield f"has max.message.bytes={most}, so {lost}", "Set it to 1048588, Kafka's default"


def _check_partition_counts(settings: Settings, counts: dict[Role, int]) -> None:
    if counts.get("catalog", 1) != 1:
        raise StreamBanditError(
            f"{settings.topic('catalog')} has {counts['catalog']} partitions, but the catalog needs exactly one, "
            "to keep its changes in order. Create it again with one partition."
        )
    if "decisions" in counts and counts["decisions"] < counts.get("requests", 0):
        raise StreamBanditError(
            f"{settings.topic('decisions')} has {counts['decisions']} partitions, but needs one for each of the "
            f"{counts['requests']} of {settings.topic('requests')}. Add partitions to it."
        )
