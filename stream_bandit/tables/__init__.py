"""The one reader of users' files: CSV, .xlsx, JSON, JSON Lines, Parquet and Avro containers."""

from stream_bandit.tables.chunk import Chunk, plain_name
from stream_bandit.tables.ids import damage_to, look_alikes, refuse_damaged_ids, spreadsheet_form
from stream_bandit.tables.objects import Record
from stream_bandit.tables.reader import Note, naming_file, read_records, read_table
from stream_bandit.tables.text import lines_of, open_text
from stream_bandit.tables.time_columns import FileDateOrder, TimeColumns

__all__ = [
    "Chunk",
    "FileDateOrder",
    "Note",
    "Record",
    "TimeColumns",
    "damage_to",
    "lines_of",
    "look_alikes",
    "naming_file",
    "open_text",
    "plain_name",
    "read_records",
    "read_table",
    "refuse_damaged_ids",
    "spreadsheet_form",
]
