"""Turns what a user gave as a log into parts that can be read in chunks: a frame, or each of some files."""

import glob
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from stream_bandit import limits
from stream_bandit.backtest.sources import vowpal
from stream_bandit.errors import InvalidInput
from stream_bandit.tables import CHUNK_ROWS, Chunk, check_titles, chunks_of, plain_name, read_table

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class Part(NamedTuple):
    """One file or frame. `read` takes the names that mark a header and a counter for notes, and starts anew."""

    name: str
    read: Callable[[Collection[str], Counter[str]], Iterator[Chunk]]


def refuse_too_many(rows: int) -> None:
    if rows > limits.MAX_LOG_ROWS:
        raise InvalidInput(
            f"The log has more than the limit of {limits.MAX_LOG_ROWS:,} rows. Give it fewer files, or a random sample."
        )


def _stated_rows(path: Path) -> int:
    """Return the number of rows that a Parquet file says it has. Any other file is counted as it is read."""
    try:
        return int(parquet.read_metadata(path).num_rows) if path.is_file() else 0
    except (OSError, pa.ArrowException):
        return 0


def _is_path(given: Any) -> bool:
    return isinstance(given, str | os.PathLike)


def files_in(given: Any) -> list[Path]:
    """Return the files that a path, a folder, a glob or a list of those names. A frame has none."""
    if isinstance(given, list | tuple) and all(map(_is_path, given)):
        return list({path.resolve(): path for one in given for path in files_in(one)}.values())
    if not _is_path(given):
        return []
    path = Path(given).expanduser()
    if path.is_dir():
        # Spark and its kin leave _SUCCESS and .crc files beside the data.
        inside = [own for own in path.rglob("*") if not any(p[0] in "._" for p in own.relative_to(path).parts)]
        found = sorted(own for own in inside if own.is_file())
    elif path.exists() or not glob.has_magic(str(path)):
        return [path]
    else:
        matches = sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207
        found = files_in([match for match in matches if not Path(match).name.startswith("_")])
    if not found:
        raise InvalidInput(f"{path}: there is no file in this folder, or none that matches this pattern.")
    return found


def _file_chunks(path: Path, partitioned: bool, expect: Collection[str], notes: Counter[str]) -> Iterator[Chunk]:
    def note(sentence: str) -> None:
        notes[sentence.replace("{", "{{").replace("}", "}}")] = 1

    if path.is_file() and vowpal.is_text_format(path):
        chunks = chunks_of(vowpal.read_text(path, notes))
    else:
        chunks = read_table(path, expect, lambda records: vowpal.translate(records, notes), note)
    # A folder named like day=2025-07-01 stands for a column that was left out of the files inside it.
    folders = [folder.partition("=") for folder in path.parent.parts if partitioned and "=" in folder[1:]]
    for chunk in chunks:
        batch = chunk.batch
        for name, value in {name: value for name, _, value in folders}.items():
            if plain_name(name) not in chunk.columns:
                cell = pa.scalar(None if value == _NULL_PARTITION else unquote(value), pa.string())
                batch = batch.append_column(name, pa.repeat(cell, len(chunk)))
        yield Chunk(batch, chunk.numbers, chunk.unit) if folders else chunk


def _column_of(series: Any) -> pa.Array:
    """Convert a pandas column. One of mixed types becomes text, as it would in a CSV file."""
    try:
        return pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        return pa.array(series.map(str, na_action="ignore"), pa.string(), from_pandas=True)


def _plain_type(kind: pa.DataType) -> pa.DataType:
    """Return a type without the string views that polars uses, which many of Arrow's functions cannot take."""
    if pa.types.is_dictionary(kind):
        return pa.dictionary(pa.int32(), _plain_type(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _plain_type(field.type)) for field in kind])
    if pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.large_list(_plain_type(kind.value_type))
    return pa.string() if pa.types.is_string_view(kind) else kind


def _batches_of(frame: Any) -> Iterator[pa.RecordBatch]:
    if not hasattr(frame, "iloc"):
        table = pa.table(frame)
        plain = pa.schema([(field.name, _plain_type(field.type)) for field in table.schema])
        for start in range(0, len(table), CHUNK_ROWS):
            yield from table.slice(start, CHUNK_ROWS).cast(plain).combine_chunks().to_batches()
        return
    # A pandas frame is converted a piece at a time, so that it is never held twice.
    index = [name for name in frame.index.names if name is not None and name not in frame.columns]
    for start in range(0, len(frame), 4 * CHUNK_ROWS):
        piece = frame.iloc[start : start + 4 * CHUNK_ROWS]
        columns = list((piece.reset_index(index) if index else piece).items())
        table = pa.table([_column_of(series) for _, series in columns], names=[str(name) for name, _ in columns])
        yield from table.combine_chunks().to_batches(CHUNK_ROWS)


def _frame_chunks(frame: Any, _expect: Collection[str], _notes: Counter[str]) -> Iterator[Chunk]:
    read = 0
    for batch in filter(len, _batches_of(frame)):
        check_titles(batch.schema.names)
        yield Chunk(batch, np.arange(len(batch)) + read, "the row at position")
        read += len(batch)


def parts_of(given: Any) -> tuple[str, list[Part]]:
    """Return a name for the whole log, and its parts."""
    if paths := files_in(given):
        refuse_too_many(sum(map(_stated_rows, paths)))
        first, *others = [given] if _is_path(given) else given
        name = f"{len(paths):,} files" if others else Path(first).name
        partitioned = paths != [Path(first)]
        return name, [Part(str(path), partial(_file_chunks, path, partitioned)) for path in paths]
    if not isinstance(given, dict) and not any(hasattr(given, name) for name in ("iloc", "__arrow_c_stream__")):
        hint = " Call its collect() first." if hasattr(given, "collect") else ""
        raise InvalidInput(
            f"A log must be a path, or a pandas, polars or Arrow table. This is a {type(given).__name__}.{hint}"
        )
    if isinstance(given, pa.RecordBatchReader):  # A stream can be read only once, and dates may need two passes.
        given = given.read_all()
    return "the table", [Part("the table", partial(_frame_chunks, given))]
