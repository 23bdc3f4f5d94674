"""The files that commands write."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from stream_bandit.errors import InvalidInput

if TYPE_CHECKING:
    from stream_bandit.backtest import Result


def check_outputs(file: Path | None, *outputs: Path | None) -> None:
    taken = {file.resolve()} if file else set()
    for path in filter(None, outputs):
        if path.is_dir() or not path.parent.is_dir():
            raise InvalidInput(f"Cannot write {path}: it must name a file in a folder that exists.")
        if path.resolve() in taken:
            raise InvalidInput(f"Cannot write {path}: this command uses that file already.")
        taken.add(path.resolve())


def save(path: Path, write: Callable[[Path], object]) -> None:
    """A file of that name is replaced only by a whole new one."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        write(partial)
        partial.replace(path)
    except OSError as error:
        raise InvalidInput(f"Cannot write {path}: {error.strerror or error}") from None
    finally:
        partial.unlink(missing_ok=True)


def save_report(path: Path, result: "Result") -> None:
    from stream_bandit.backtest import html_report

    save(path, lambda partial: partial.write_text(html_report(result), "utf-8", "backslashreplace"))
