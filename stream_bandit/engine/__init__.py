"""Chooses ads and learns from late clicks. It does no I/O and reads no clock."""

from stream_bandit.engine.api import Decisions, Engine

__all__ = ["Decisions", "Engine"]
