"""Avro records on the wire: framing, writer schemas, the schema registry, and batches as Arrow columns."""

from stream_bandit.wire.codec import Codec, Decoded, decode, encode
from stream_bandit.wire.records import decision_records, requests_of, to_dicts
from stream_bandit.wire.registry import RegistryUnavailable
from stream_bandit.wire.rules import rule_columns, terms_of

__all__ = [
    "Codec",
    "Decoded",
    "RegistryUnavailable",
    "decision_records",
    "decode",
    "encode",
    "requests_of",
    "rule_columns",
    "terms_of",
    "to_dicts",
]
