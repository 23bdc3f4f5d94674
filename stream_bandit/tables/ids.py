"""Finds ids that a spreadsheet has damaged, or that were probably mistyped. Ids are matched exactly everywhere."""

import re
from collections.abc import Iterable
from unicodedata import normalize

import pyarrow as pa
import pyarrow.compute as pc

from stream_bandit.tables.chunk import Chunk

SPREADSHEET_DIGITS = 15  # A spreadsheet keeps this many digits of a number.
_MOST_LOOK_ALIKES = 5
_ROUNDED = r"\d([.,]\d+)?[Ee]\+\d\d+"
_FORMULA_ERROR = r"#(N/A|REF!|VALUE!|NAME\?|DIV/0!|NUM!|NULL!|SPILL!|CALC!|ERROR!|###+)"
_DAMAGED = re.compile(f"(?P<rounded>{_ROUNDED})|{_FORMULA_ERROR}")
_ROUNDED_CAUSE = (
    "a long id that was stored as a number and has lost digits. "
    "Take the ids from their source again, into a column formatted as text"
)
_ERROR_CAUSE = "a spreadsheet's error. Correct the cell"


def damage_to(text: str, is_id: bool = True) -> str | None:
    """Return what a spreadsheet did to a cell, and the fix, as the end of a sentence. None means no damage shows."""
    if not (found := _DAMAGED.fullmatch(text)):
        return None
    if found["rounded"]:
        return _ROUNDED_CAUSE if is_id else None
    return _ERROR_CAUSE


def refuse_damaged_ids(chunk: Chunk, name: str) -> None:
    """Raise for the first cell that shows damage in a column of ids."""
    if name not in chunk.columns or pa.types.is_nested(kind := chunk.columns[name].type) or pa.types.is_integer(kind):
        return
    cells = chunk.text(name)
    for mark, pattern, cause in ((b"+", _ROUNDED, _ROUNDED_CAUSE), (b"#", _FORMULA_ERROR, _ERROR_CAUSE)):
        # Looking for one byte in the whole column is far quicker than matching each cell.
        if mark in bytes(cells.buffers()[2] or b""):
            damaged = pc.match_substring_regex(cells, f"^({pattern})$").fill_null(False)
            chunk.refuse(name, damaged.to_numpy(zero_copy_only=False), f"{cause}.")


def spreadsheet_form(id_: str) -> str:
    """Return an id as a spreadsheet saves it after taking it for a number: 007 becomes 7, and long ids end in zeros."""
    if not id_.isdigit():
        return id_
    digits = id_.lstrip("0") or "0"
    return digits[:SPREADSHEET_DIGITS].ljust(len(digits), "0")


def look_alikes(ids: Iterable[str], plural: str, known: Iterable[str] = ()) -> list[str]:
    """Return a sentence for each of the first few ids that differ from another only in case or in accents' encoding.

    Ids in `known` are compared with, but are not themselves reported.
    """
    known = dict.fromkeys(known)
    new = [spelling for spelling in dict.fromkeys(ids) if spelling not in known]
    first_spelling: dict[str, str] = {}
    sentences = []
    for spelling in (*known, *new) if new else ():
        first = first_spelling.setdefault(normalize("NFKC", spelling).casefold().strip(" ."), spelling)
        if first != spelling and spelling not in known:
            sentences.append(f"{first!a} and {spelling!a} look alike, and count as two {plural}.")
    return sentences[:_MOST_LOOK_ALIKES]
