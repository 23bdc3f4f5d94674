"""What commands print and the files that they write, and the signals that stop them."""

import json
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer
from rich.cells import cell_len

from stream_bandit.errors import InvalidInput
from stream_bandit.timing import Throttle

if TYPE_CHECKING:
    from stream_bandit.backtest import Result
    from stream_bandit.backtest.log import Progress
    from stream_bandit.backtest.reading import Reading

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
_LABELS = {"name": "name", "advertiser_id": "advertiser"}


def printable(text: str) -> str:
    """Escape control characters, so that an id or a file's contents cannot drive the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 ad" or "2,000 ads"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def print_line(text: str = "") -> None:
    print(printable(text), flush=True)


def warn(text: str) -> None:
    print(f"warning: {printable(text)}", file=sys.stderr)


def fail(text: str, code: int = 1) -> NoReturn:
    """Print an error on one line, and exit."""
    print(f"error: {printable(' '.join(text.split()))}", file=sys.stderr)
    sys.exit(code)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], align: str = "<") -> None:
    """Print rows in columns. `align` has < or > for each column, and columns past its end are aligned right."""
    # Rich's own Table is 30 times slower, which shows in a catalog of 10,000 ads.
    lines = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    sides = align.ljust(len(header), ">")
    for line in lines:
        gaps = (" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True))
        cells = (cell + gap if side == "<" else gap + cell for cell, gap, side in zip(line, gaps, sides, strict=True))
        print("  ".join(cells).rstrip())


def print_reading(reading: "Reading") -> None:
    """Print what was read from a log, a labelled line for each thing."""
    for label, text in reading.lines():
        print_line(f"{label:<10}{text}")


def print_ad_table(
    ads: Sequence[Mapping[str, Any]], header: Sequence[str], rows: Iterable[Sequence[object]], align: str = ""
) -> None:
    """Print a row for each ad, after its id, and its name and advertiser if any of the ads has one."""
    labels = {"ad_id": "ad"} | {field: title for field, title in _LABELS.items() if any(ad[field] for ad in ads)}
    named = ((*(ad[field] or "" for field in labels), *row) for ad, row in zip(ads, rows, strict=True))
    print_table((*labels.values(), *header), named, "<" * len(labels) + align)


@contextmanager
def progress_bar() -> Iterator["Progress"]:
    """Show progress on standard error, if that is a terminal."""
    from rich import console, progress

    errors = console.Console(stderr=True)
    columns = ("{task.description}", progress.BarColumn(), "{task.completed:,} rows", progress.TimeElapsedColumn())
    with progress.Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal) as bar:
        task = bar.add_task("Reading", total=None)
        yield lambda stage, done, total: bar.update(task, description=stage, completed=done, total=total)


def every(seconds: float) -> Callable[[], bool]:
    """Return a function that is true once in each period, starting one period from now."""
    throttle = Throttle(seconds)
    throttle.allows(time.monotonic())
    return lambda: throttle.allows(time.monotonic())


def stop_on_signal() -> threading.Event:
    """Return an event that SIGTERM or SIGINT sets. A second signal ends the process at once."""
    stop = threading.Event()
    signals = (signal.SIGTERM, signal.SIGINT)

    def on_signal(*_: object) -> None:
        for number in signals:
            signal.signal(number, signal.SIG_DFL)
        # Another thread sets the event, since the code that this handler interrupted may hold its lock.
        threading.Thread(target=stop.set).start()

    for number in signals:
        signal.signal(number, on_signal)
    return stop


def check_outputs(inputs: Iterable[Path], *outputs: Path | None) -> None:
    """Refuse, before any work is done, an output that has no folder or would replace one of the `inputs`."""
    taken = {file.resolve() for file in inputs}
    for path in filter(None, outputs):
        if path.is_dir() or not path.parent.is_dir():
            raise InvalidInput(f"Cannot write {path}: it must name a file in a folder that exists.")
        if path.resolve() in taken:
            raise InvalidInput(f"Cannot write {path}: this command uses that file already.")
        taken.add(path.resolve())


def save(path: Path, write: Callable[[Path], object]) -> None:
    """Write a file under a temporary name and then rename it, so that a failure leaves the old file whole."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        write(partial)
        partial.replace(path)
    except OSError as error:
        raise InvalidInput(f"Cannot write {path}: {error.strerror or error}") from None
    finally:
        partial.unlink(missing_ok=True)


def save_report(path: Path, result: "Result") -> None:
    save(path, lambda partial: partial.write_text(result.to_html(), "utf-8"))
