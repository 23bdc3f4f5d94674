"""Opens a file as text. A name that ends in .gz, .bz2 or .zst is decompressed, within a limit on its size."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from shutil import copyfileobj
from tempfile import TemporaryDirectory
from typing import TextIO

import pyarrow as pa

from stream_bandit import limits
from stream_bandit.errors import InvalidInput

_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_SAMPLE_BYTES = 16 * 1024 * 1024
_BLOCK_BYTES = 1024 * 1024


def in_mib(size: int) -> str:
    return f"{size >> 20:,} MiB"


def check_size(path: Path, most_bytes: int | None = None) -> None:
    """Refuse a file that holds more than `most_bytes`, or that expands further than real data does."""
    size = path.stat().st_size
    most_expanded = max(limits.ANY_EXPANSION_BYTES, size * limits.MAX_EXPANSION)
    with pa.input_stream(path) as stream:
        if isinstance(stream, pa.CompressedInputStream):
            size = 0
            while size <= min(most_expanded, most_bytes or most_expanded) and (block := stream.read(_BLOCK_BYTES)):
                size += len(block)
    if most_bytes and size > most_bytes:
        raise InvalidInput(f"it holds more than the limit of {in_mib(most_bytes)}. Split it into smaller files.")
    if size > most_expanded:
        raise InvalidInput(
            f"it expands to more than the limit of {limits.MAX_EXPANSION:,} times its size. "
            "If it is what you meant to give, decompress it first."
        )


def encoding_of(path: Path) -> str:
    """Return the codec of a file's text: UTF-8, UTF-16 or Windows-1252."""
    import chardet  # Importing this here lets commands that read no file start sooner.

    with pa.input_stream(path) as stream:
        sample = stream.read(_SAMPLE_BYTES + 1)  # The extra byte shows that the sample may end inside a character.
    found = chardet.detect(sample, max_bytes=_SAMPLE_BYTES, include_encodings=_ENCODINGS, compat_names=False)
    return "utf-8" if found["encoding"] in (None, "ascii") else str(found["encoding"])


def open_text(path: Path, encoding: str | None = None) -> TextIO:
    """Return a file's text as a stream. A caller that gives `encoding` has checked the file's size already."""
    if encoding is None:
        check_size(path)
    return io.TextIOWrapper(pa.input_stream(path), encoding or encoding_of(path))


@contextmanager
def as_utf8(path: Path, encoding: str) -> Iterator[Path]:
    """Yield the file itself if it is UTF-8, and otherwise a temporary copy that is."""
    if encoding.startswith("utf-8"):
        yield path
        return
    with TemporaryDirectory(prefix="stream-bandit-") as folder:
        copy = Path(folder, "utf-8")
        with (
            io.TextIOWrapper(pa.input_stream(path), encoding, newline="") as source,
            copy.open("w", encoding="utf-8", newline="") as target,
        ):
            copyfileobj(source, target)
        yield copy


def lines_of(text: TextIO) -> Iterator[tuple[int, str]]:
    """Yield each line that is not blank, with its number. One that is too long is refused before it is all read."""
    for number, line in enumerate(iter(lambda: text.readline(limits.MAX_LINE_CHARACTERS + 1), ""), 1):
        if len(line) > limits.MAX_LINE_CHARACTERS:
            raise InvalidInput(f"line {number} is longer than the limit of {in_mib(limits.MAX_LINE_CHARACTERS)}.")
        if not line.isspace():
            yield number, line
