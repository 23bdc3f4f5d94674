"""Every setting, once: the flags, the variables and the keys of the TOML file all come from this model."""

import re
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, ConfigDict, Field, field_validator, model_validator

from stream_bandit.engine import Options
from stream_bandit.errors import InvalidInput
from stream_bandit.policies import Policy, check_policy_text, load_policy

Role = Literal["catalog", "requests", "decisions", "clicks", "renders", "replies", "dead-letters"]
DEFAULT_PREFIX = "ads."
_DAY_S = 86_400
_load_policy_once = cache(load_policy)


def _legal_in_kafka(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9._-]{0,230}", name):
        raise ValueError("may hold only letters, digits, '.', '_' and '-', and at most 230 of them")
    return name


def _as_property(value: Any) -> Any:
    return str(value).lower() if isinstance(value, bool | int | float) else value


TopicName = Annotated[str, AfterValidator(_legal_in_kafka)]


class Settings(Options):
    """A deployment's settings: the engine's options, and all that a worker or a command needs besides."""

    model_config = ConfigDict(hide_input_in_errors=True)

    brokers: str = Field(default="", description="Kafka's bootstrap servers: host:port[,host:port].")
    database: str = Field(
        default="", repr=False, description="postgresql://user:password@host/name, or sqlite:///FILE."
    )
    registry: str | None = Field(default=None, repr=False, description="The URL of a Confluent schema registry.")
    registry_config: dict[str, str] = Field(default={}, repr=False, description="A property of the registry's client.")
    kafka: dict[str, str] = Field(default={}, repr=False, description="A librdkafka property.")
    prefix: TopicName = Field(
        default=DEFAULT_PREFIX, description="Starts each topic's name, and names this deployment in the database."
    )
    topics: dict[Role, TopicName] = Field(default={}, description="A topic's whole name, as in clicks=web.clicks.")
    group: str = Field(default="", description="The workers' consumer group. By default the prefix, then 'workers'.")
    writer_schemas: list[Path] = Field(default=[], description="An Avro schema that your producers write with.")
    bare_schemas: dict[Role, Path] = Field(
        default={}, description="The schema of a topic whose records have no header, as in clicks=click.avsc."
    )
    deadline_s: float = Field(
        default=10, ge=0, le=365 * _DAY_S, description="A request older than this gets no ad. 0 turns it off."
    )
    checkpoint_s: float = Field(default=2, gt=0, le=_DAY_S, description="Seconds between checkpoints.")
    summary_s: float = Field(default=10, gt=0, le=_DAY_S, description="Seconds between summary lines in the log.")
    batch_size: int = Field(default=10_000, ge=1, le=1_000_000, description="The most messages handled at once.")
    skip_lost_offsets: bool = Field(default=False, description="Go on when retention has removed unread messages.")
    replies: bool = Field(default=False, description="Answer on the replies topic too, where a request asks for it.")
    partitioner: Literal["auto", "murmur2", "crc32", "fnv1a", "off"] = Field(
        default="auto",
        description="Which partition a request belongs in. auto follows your producers; off forwards nothing.",
    )
    metrics_port: int | None = Field(
        default=None, ge=1, le=65_535, description="Serve /metrics, /healthz and /readyz on this port."
    )
    metrics_host: str = Field(default="127.0.0.1", description="The address that the metrics port listens on.")
    log_level: Literal["debug", "info", "warning", "error"] = Field(default="info", description="The least to log.")
    log_format: Literal["auto", "json", "console"] = Field(
        default="auto", description="auto is console on a terminal, and JSON elsewhere."
    )

    def topic(self, role: Role) -> str:
        """Return the name of the topic that has this role."""
        return self.topics.get(role) or self.prefix + role

    def roles(self) -> list[Role]:
        """Return the roles of the topics in use. An optional topic is switched on by the setting of the same name."""
        return [role for role in get_args(Role) if role not in ("renders", "replies") or getattr(self, role, False)]

    def load_policy(self) -> Policy:
        """Return the policy. It is made once in a process, because a user's own may be slow to read its model."""
        return _load_policy_once(self.policy)

    def require(self, *names: str) -> None:
        """Raise an error that says how to give the first of these settings that is empty."""
        for name in names:
            if not getattr(self, name):
                raise InvalidInput(
                    f"No {name} given. Pass --{name}, set STREAM_BANDIT_{name.upper()}, or put it in the --config file."
                )

    @field_validator("policy")
    @classmethod
    def _known_policy(cls, policy: str) -> str:
        check_policy_text(policy)
        return policy

    @field_validator("brokers")
    @classmethod
    def _plain_addresses(cls, brokers: str) -> str:
        if "@" in brokers:
            raise ValueError("takes no credentials: pass them as --kafka sasl.username=... and sasl.password=...")
        return brokers.strip()

    @field_validator("kafka", "registry_config", mode="before")
    @classmethod
    def _properties_are_text(cls, given: Any) -> Any:
        return {name: _as_property(value) for name, value in given.items()} if isinstance(given, dict) else given

    @model_validator(mode="before")
    @classmethod
    def _group_follows_prefix(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {**given, "group": given.get("group") or f"{given.get('prefix', DEFAULT_PREFIX)}workers"}

    @model_validator(mode="after")
    def _topics_differ(self) -> Self:
        names = [self.topic(role) for role in self.roles()]
        if shared := {name for name in names if names.count(name) > 1}:
            raise ValueError(f"topics: {min(shared)} is named for two roles, and each needs a topic of its own")
        return self
