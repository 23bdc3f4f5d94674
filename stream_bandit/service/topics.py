"""Checks that the topics exist and fit together, and creates the missing ones."""

import logging
import time

from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic

from stream_bandit.errors import StreamBanditError
from stream_bandit.service.clients import admin_config
from stream_bandit.settings import Role, Settings

TIMEOUT_S = 5
DEFAULT_PARTITIONS = 4
_CREATE_TIMEOUT_S = 30
_BROKER_DEFAULT = -1
# A replay needs the catalog as it was, so neither time nor compaction may remove a record.
_KEEP_EVERYTHING = {"cleanup.policy": "delete", "retention.ms": "-1", "retention.bytes": "-1"}
_CONFIGS = {"catalog": _KEEP_EVERYTHING, "replies": {"retention.ms": "3600000"}}


class Cluster:
    """An admin client whose connection troubles end up in one error, not in the log."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._trouble = "no answer"
        config = admin_config(settings)
        config["logger"] = self
        self.admin = AdminClient(config)

    def log(self, level: int, _template: str, _facility: str, _client: str, message: str) -> None:
        if level >= logging.ERROR or "Disconnected" in message:
            self._trouble = message.partition("]: ")[2] or message

    def partitions(self) -> dict[Role, int]:
        """The partition count of each of our topics that exists."""
        try:
            # Asking for all topics, since asking for one by name can make a broker create it.
            topics = self.admin.list_topics(timeout=TIMEOUT_S).topics
        except KafkaException:
            self.admin.poll(0)
            raise StreamBanditError(
                f"Cannot reach Kafka at {self._settings.brokers}: {self._trouble}. "
                "Check --brokers, and any security properties given with --kafka."
            ) from None
        found = {role: topics.get(self._settings.topic(role)) for role in self._settings.roles()}
        return {role: len(topic.partitions) for role, topic in found.items() if topic and topic.partitions}


def check_topics(settings: Settings, *roles: Role) -> dict[Role, int]:
    """The partition counts of these topics (by default all in use), or an error that says what is wrong."""
    counts = Cluster(settings).partitions()
    wanted = roles or settings.roles()
    if missing := [settings.topic(role) for role in wanted if role not in counts]:
        raise StreamBanditError(
            f"Missing topic{'s' * (len(missing) > 1)}: {', '.join(missing)}. "
            "Run `stream-bandit init` with the same settings, or check --prefix and the right to describe topics."
        )
    counts = {role: counts[role] for role in wanted}
    _check_shape(settings, counts)
    return counts


def create_topics(settings: Settings, partitions: int | None = None, replication: int | None = None) -> list[str]:
    """Create the missing topics and return their names. Those that exist are only looked at."""
    cluster = Cluster(settings)
    existing = cluster.partitions()
    shards = existing.get("requests") or partitions or existing.get("decisions") or DEFAULT_PARTITIONS
    sizes = {"catalog": 1, "dead-letters": 1, "requests": shards, "decisions": shards}
    missing = {role: sizes.get(role, partitions or shards) for role in settings.roles() if role not in existing}
    _check_shape(settings, existing | missing)
    if not missing:
        return []
    new = [
        NewTopic(settings.topic(role), size, replication or _BROKER_DEFAULT, config=_CONFIGS.get(role, {}))
        for role, size in missing.items()
    ]
    created = []
    for name, outcome in cluster.admin.create_topics(new, request_timeout=_CREATE_TIMEOUT_S).items():
        try:
            outcome.result()
            created.append(name)
        except KafkaException as error:
            if error.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:  # Another `init` may have been quicker.
                raise StreamBanditError(f"Cannot create the topic {name}: {error.args[0].str()}") from None
    # A broker's metadata trails the controller's answer, and the next command must find the topics.
    deadline = time.monotonic() + _CREATE_TIMEOUT_S
    while not missing.keys() <= cluster.partitions().keys() and time.monotonic() < deadline:
        time.sleep(0.1)
    return created


def _check_shape(settings: Settings, counts: dict[Role, int]) -> None:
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
