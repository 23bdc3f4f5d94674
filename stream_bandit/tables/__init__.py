"""The one reader of users' files: CSV, .xlsx, JSON, JSON Lines, Parquet and Avro containers."""

from stream_bandit.tables.chunk import CHUNK_ROWS, Chunk, check_titles, plain_name
from stream_bandit.tables.ids import SPREADSHEET_DIGITS, damage_to, look_alikes, refuse_damaged_ids, spreadsheet_form
from stream_bandit.tables.objects import Record, cell_text, chunks_of
from stream_bandit.tables.reader import Note, ignore_note, naming_file, read_records, read_table
from stream_bandit.tables.text import lines_of, open_text
from stream_bandit.tables.time_columns import FileDateOrder, TimeColumns

__all__ = [
    "CHUNK_ROWS",
    "SPREADSHEET_DIGITS",
    "Chunk",
    "FileDateOrder",
    "Note",
    "Record",
    "TimeColumns",
    "cell_text",
    "check_titles",
    "chunks_of",
    "damage_to",
    "ignore_note",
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
