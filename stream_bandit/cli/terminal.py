"""Printing for people, and the signals they send."""

import json
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, NoReturn

import typer
from rich.cells import cell_len

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def printable(text: str) -> str:
    """Control characters as escapes, so that an id or a file's contents cannot drive the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def say(text: str = "") -> None:
    print(printable(text), flush=True)


def warn(text: str) -> None:
    print(f"warning: {printable(text)}", file=sys.stderr)


def fail(text: str, code: int = 1) -> NoReturn:
    print(f"error: {printable(' '.join(text.split()))}", file=sys.stderr)
    sys.exit(code)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], align: str = "<") -> None:
    """`align` has < or > for each column; those after its end go right. No cell is ever cut or wrapped."""
    lines = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        gaps = (" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True))
        sides = align.ljust(len(line), ">")
        cells = (cell + gap if side == "<" else gap + cell for cell, gap, side in zip(line, gaps, sides, strict=True))
        print("  ".join(cells).rstrip())


def every(seconds: float) -> Callable[[], bool]:
    """A check that is true once in each such period."""
    due = time.monotonic() + seconds

    def is_due() -> bool:
        nonlocal due
        if time.monotonic() < due:
            return False
        due = time.monotonic() + seconds
        return True

    return is_due


def stop_on_signal() -> threading.Event:
    """An event that SIGTERM or SIGINT sets. A second signal ends the process at once."""
    stop = threading.Event()
    signals = (signal.SIGTERM, signal.SIGINT)

    def on_signal(*_: object) -> None:
        for number in signals:
            signal.signal(number, signal.SIG_DFL)
        # From another thread: the code this handler interrupted may hold the event's lock.
        threading.Thread(target=stop.set).start()

    for number in signals:
        signal.signal(number, on_signal)
    return stop
