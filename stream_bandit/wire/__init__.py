"""Avro records on the wire: framing, writer schemas, the schema registry, and batches as Arrow columns."""

from stream_bandit.wire.avro.registry import RegistryUnavailable
from stream_bandit.wire.codec import Codec, Decoded, decode, encode
from stream_bandit.wire.records import answer_columns, decision_records, logged_decisions, requests_of, to_dicts

__all__ = [
    "Codec",
    "Decoded",
    "RegistryUnavailable",
    "answer_columns",
    "decision_records",
    "decode",
    "encode",
    "logged_decisions",
    "requests_of",
    "to_dicts",
]
