"""The one reader of users' files: CSV, JSON, JSON Lines, Parquet and Avro containers."""

from stream_bandit.tables.chunk import Chunk, plain_name
from stream_bandit.tables.reader import read_records, read_table

__all__ = ["Chunk", "plain_name", "read_records", "read_table"]
