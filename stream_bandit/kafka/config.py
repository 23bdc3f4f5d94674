"""Builds librdkafka's properties. The user's override our defaults, but not those that the guarantees rest on."""

from typing import Any

from stream_bandit.errors import InvalidInput
from stream_bandit.logs import LibrdkafkaLog
from stream_bandit.settings import Settings

_COMMON = {
    "client.id": "stream-bandit",
    "allow.auto.create.topics": "false",
    "socket.nagle.disable": "true",
    "socket.keepalive.enable": "true",
    "reconnect.backoff.max.ms": "1000",
}
# With librdkafka's defaults, a broker that stops answering holds a client up for a minute, and a new leader or an
# added partition can go unnoticed for five.
_FAILOVER = {
    "socket.timeout.ms": "5000",
    "socket.connection.setup.timeout.ms": "5000",
    "topic.metadata.refresh.interval.ms": "1000",
    "retry.backoff.max.ms": "500",
    "metadata.max.age.ms": "900000",  # Left unset, it would shrink to three refresh intervals.
}
_CONSUMER = {
    "isolation.level": "read_committed",
    "session.timeout.ms": "6000",
    "heartbeat.interval.ms": "1000",
    # A partition that becomes readable waits for the fetch in flight, and a full queue for this backoff.
    "fetch.wait.max.ms": "50",
    "fetch.queue.backoff.ms": "10",
    "fetch.error.backoff.ms": "200",
}
# A topic's max.message.bytes applies to a whole batch, and is often lowered. This size is used when it is unknown.
_CAUTIOUS_BATCH_BYTES = 131_072
_PRODUCER = {
    "partitioner": "murmur2_random",  # Keys land where Java's client puts them.
    "linger.ms": "1",
    "queue.buffering.max.kbytes": "131072",
}

_CONSUMER_FIXED = {
    "enable.auto.commit": "false",
    "enable.auto.offset.store": "false",
    "auto.offset.reset": "error",
    "partition.assignment.strategy": "cooperative-sticky",
}
_PRODUCER_FIXED = {"enable.idempotence": "true", "acks": "all", "message.timeout.ms": "0"}
_FIXED = {**_CONSUMER_FIXED, **_PRODUCER_FIXED, "transactional.id": ""}

# librdkafka knows these by two names, and would take whichever came last.
_ALIASES = {
    "delivery.timeout.ms": "message.timeout.ms",
    "request.required.acks": "acks",
    "queue.buffering.max.ms": "linger.ms",
    "fetch.message.max.bytes": "max.partition.fetch.bytes",
    "metadata.broker.list": "bootstrap.servers",
}


def admin_config(settings: Settings) -> dict[str, Any]:
    return _config(settings, {})


def consumer_config(settings: Settings) -> dict[str, Any]:
    return _config(settings, {"group.id": settings.group, **_FAILOVER, **_CONSUMER, **_CONSUMER_FIXED})


def producer_config(settings: Settings, batch_bytes: int | None = None) -> dict[str, Any]:
    batch_size = {"batch.size": str(batch_bytes or _CAUTIOUS_BATCH_BYTES)}
    return _config(settings, {**_FAILOVER, **_PRODUCER, **batch_size, **_PRODUCER_FIXED})


def _config(settings: Settings, ours: dict[str, str]) -> dict[str, Any]:
    settings.require("brokers")
    return {
        "bootstrap.servers": settings.brokers,
        **_COMMON,
        **ours,
        **_user_properties(settings),
        "logger": LibrdkafkaLog(),
    }


def _user_properties(settings: Settings) -> dict[str, str]:
    properties = {}
    for given, value in settings.kafka.items():
        name = _ALIASES.get(given, given)
        if name.endswith("_cb") or name in ("logger", "on_commit", "on_delivery", "default.topic.config"):
            raise InvalidInput(f"The Kafka property {given} takes a Python object, so it cannot be a setting.")
        if name not in _FIXED:
            properties[name] = value
        elif value.lower() != _FIXED[name] and (name, value) != ("acks", "-1"):
            raise InvalidInput(
                f"The Kafka property {given} must stay {_FIXED[name] or 'unset'}: "
                "recovery relies on it to count each request once. Remove it from the settings."
            )
    is_sasl = properties.get("security.protocol", "").lower().startswith("sasl")
    if is_sasl and not properties.keys() & {"sasl.mechanism", "sasl.mechanisms"}:
        # librdkafka would assume Kerberos, and then ask to be recompiled.
        raise InvalidInput("SASL needs the Kafka property sasl.mechanism too, such as PLAIN or SCRAM-SHA-512.")
    return properties
