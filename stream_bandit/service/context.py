"""What outlives a session."""

from dataclasses import dataclass

from stream_bandit import wire
from stream_bandit.kafka.broker import Broker, Clock
from stream_bandit.service.model_changes import ModelChanges
from stream_bandit.service.monitoring.monitor import Monitor
from stream_bandit.service.routing import Router
from stream_bandit.settings import Settings


@dataclass(frozen=True)
class WorkerContext:
    settings: Settings
    broker: Broker
    codec: wire.Codec
    clock: Clock
    monitor: Monitor
    model_changes: ModelChanges
    router: Router
