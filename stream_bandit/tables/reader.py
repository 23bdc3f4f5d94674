"""Tells a file's format from its first bytes, and reads it as columns or as records."""

import csv
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from stream_bandit.errors import InvalidInput
from stream_bandit.tables.chunk import CHUNK_ROWS, Chunk, check_titles, plain_name
from stream_bandit.tables.delimited import read_delimited
from stream_bandit.tables.objects import Record, chunks_of, read_avro, read_json
from stream_bandit.tables.text import check_size, encoding_of, open_text
from stream_bandit.tables.workbook import read_workbook

Note = Callable[[str], object]  # It is told, in a sentence, of each choice in reading that the user should check.

_JSON_START = re.compile(r"\s*(\{|\[\s*[{\]\[\"\d])")


def ignore_note(_sentence: str) -> None:
    pass


@contextmanager
def naming_file(path: Path | str) -> Iterator[None]:
    """Turn any error in reading into one message that starts with the file's name."""
    try:
        yield
    except UnicodeError:
        raise InvalidInput(f"{path}: the text is not all in one encoding that can be read. Save it as UTF-8.") from None
    except MemoryError:
        raise InvalidInput(f"{path}: it expands to more than fits in memory. Split it into smaller files.") from None
    except (InvalidInput, OSError, csv.Error, pa.ArrowException, RecursionError) as error:
        raise InvalidInput(f"{path}: {error}") from None


def _read_parquet(path: Path) -> Iterator[Chunk]:
    with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        check_titles(file.schema_arrow.names)
        read = 0
        for batch in file.iter_batches(CHUNK_ROWS, use_threads=False):
            yield Chunk(batch, np.arange(len(batch)) + read + 1, "row")
            read += len(batch)


def _open(
    path: Path, expect: Collection[str], note: Note, most_bytes: int | None = None
) -> tuple[Iterator[Chunk], None] | tuple[None, Iterator[Record]]:
    """Return chunks or records, whichever the format holds."""
    if not path.is_file():
        raise InvalidInput("this is not a regular file." if path.exists() else "there is no such file.")
    check_size(path, most_bytes)
    with pa.input_stream(path) as stream:
        magic = stream.read(4)
    if magic == b"PAR1":
        return _read_parquet(path), None
    if magic == b"Obj\x01":
        return None, read_avro(path)
    if magic == b"PK\x03\x04":
        return read_workbook(path, expect, note), None
    if magic == b"\xd0\xcf\x11\xe0":
        raise InvalidInput("this is an .xls workbook, or one with a password. Save it as .xlsx with none, or as CSV.")
    if (encoding := encoding_of(path)) == "cp1252":
        note("The file is not UTF-8, and was read as Windows-1252. If its accents look wrong, save it as UTF-8.")
    with open_text(path, encoding) as text:
        head = text.read(4096)
    if _JSON_START.match(head) or (head.strip() and path.suffix.lower() in (".json", ".jsonl")):
        return None, read_json(path, encoding)
    return read_delimited(path, encoding, expect), None


def read_table(
    path: Path,
    expect: Collection[str] = (),
    translate: Callable[[Iterator[Record]], Iterator[Record]] = iter,
    note: Note = ignore_note,
) -> Iterator[Chunk]:
    """Return the file's rows in chunks of bounded size. Read them within `naming_file(path)`.

    `expect` has plain names, which help to find a header below a title. `translate` may change JSON and Avro
    records before they become columns.
    """
    chunks, records = _open(path, expect, note)
    return chunks or chunks_of(translate(records or iter(())))


def read_records(
    path: Path, expect: Collection[str], most_rows: int, most_bytes: int, note: Note = ignore_note
) -> list[Record]:
    """Return all of a file's records, with fields by plain name and None for an empty one.

    Call this within `naming_file(path)`. Rows are counted before they are converted, so too many are refused quickly.
    """
    chunks, records = _open(path, expect, note, most_bytes)
    too_many = InvalidInput(f"it has more than the limit of {most_rows:,} rows.")
    if records is not None:
        if len(found := list(islice(records, most_rows + 1))) > most_rows:
            raise too_many
    else:
        kept, rows = [], 0
        for chunk in chunks or ():
            kept.append(chunk)
            if (rows := rows + len(chunk)) > most_rows:
                raise too_many
        found = [record for chunk in kept for record in _records_in(chunk)]
    for at, record in enumerate(found):
        values = (None if value == "" else value for value in record.fields.values())
        found[at] = record._replace(fields=dict(zip(_plain_names(tuple(record.fields)), values, strict=True)))
    return found


def _records_in(chunk: Chunk) -> Iterator[Record]:
    rows = pa.record_batch(chunk.columns).to_pylist(maps_as_pydicts="strict")
    return (Record(chunk.unit, number, fields) for number, fields in zip(chunk.numbers.tolist(), rows, strict=False))


@lru_cache(maxsize=64)
def _plain_names(titles: tuple[str, ...]) -> list[str]:
    check_titles(titles)
    return list(map(plain_name, titles))
