"""Tells a file's format from its first bytes, and reads it as columns or as records."""

import csv
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from stream_bandit.errors import InvalidInput
from stream_bandit.tables.chunk import CHUNK_ROWS, Chunk, plain_name, refuse_repeats
from stream_bandit.tables.delimited import read_delimited
from stream_bandit.tables.objects import Record, chunks_of, read_avro, read_json

_JSON_START = re.compile(rb"(\xef\xbb\xbf)?\s*(\{|\[\s*[{\]\[\"\d])")


@contextmanager
def naming_file(path: Path) -> Iterator[None]:
    """Turn any error in reading into one message that starts with the file's name."""
    try:
        yield
    except UnicodeError:
        raise InvalidInput(f"{path}: the text is not UTF-8. Save it as UTF-8.") from None
    except (InvalidInput, OSError, csv.Error, pa.ArrowException, RecursionError) as error:
        raise InvalidInput(f"{path}: {error}") from None


def _read_parquet(path: Path) -> Iterator[Chunk]:
    with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        refuse_repeats(file.schema_arrow.names)
        read = 0
        for batch in file.iter_batches(CHUNK_ROWS, use_threads=False):
            yield Chunk(batch, np.arange(len(batch)) + read + 1, "row")
            read += len(batch)


def _open(path: Path, expect: Collection[str]) -> tuple[Iterator[Chunk], None] | tuple[None, Iterator[Record]]:
    """Return chunks or records, whichever the format holds. A name ending in .gz, .bz2 or .zst is decompressed."""
    if not path.is_file():
        raise InvalidInput("this is not a regular file." if path.exists() else "there is no such file.")
    with pa.input_stream(path) as stream:
        head = stream.read(4096)
    if head.startswith(b"PAR1"):
        return _read_parquet(path), None
    if head.startswith(b"Obj\x01"):
        return None, read_avro(path)
    if head.startswith(b"PK\x03\x04"):
        raise InvalidInput("this is a workbook or a zip archive. Save the sheet as CSV.")
    if _JSON_START.match(head) or (head.strip() and path.suffix.lower() in (".json", ".jsonl")):
        return None, read_json(path)
    return read_delimited(path, expect), None


def read_table(
    path: Path, expect: Collection[str] = (), translate: Callable[[Iterator[Record]], Iterator[Record]] = iter
) -> Iterator[Chunk]:
    """Return the file's rows in chunks of bounded size. Read them within `naming_file(path)`.

    `expect` has plain names, which help to find a header below a title. `translate` may change JSON and Avro
    records before they become columns.
    """
    chunks, records = _open(path, expect)
    return chunks or chunks_of(translate(records or iter(())))


def _records_in(chunks: Iterator[Chunk]) -> Iterator[Record]:
    for chunk in chunks:
        rows = pa.record_batch(chunk.columns).to_pylist(maps_as_pydicts="strict")
        for number, fields in zip(chunk.numbers.tolist(), rows, strict=False):
            yield Record(chunk.unit, number, fields)


def read_records(path: Path | str, expect: Collection[str] = ("ad_id",)) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield where each record is, such as "row 7", and its fields by plain name. Empty fields are left out."""
    with naming_file(Path(path)):
        chunks, records = _open(Path(path), expect)
        for unit, number, fields in records or _records_in(chunks or iter(())):
            refuse_repeats(fields)
            filled = {plain_name(title): value for title, value in fields.items() if value not in (None, "")}
            yield f"{unit} {number}", filled
