"""The one reader of users' files: CSV, JSON, JSON Lines, Parquet and Avro containers."""

from stream_bandit.tables.chunk import Chunk, look_alikes, plain_name
from stream_bandit.tables.objects import Record
from stream_bandit.tables.reader import naming_file, read_records, read_table

__all__ = ["Chunk", "Record", "look_alikes", "naming_file", "plain_name", "read_records", "read_table"]
