"""Rows of a table that remember where in the file they came from, and the rules for the names in them."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from unicodedata import normalize

import pyarrow as pa

from stream_bandit.columns.kernel import Array
from stream_bandit.errors import InvalidInput

CHUNK_ROWS = 16_384
_MOST_LOOK_ALIKES = 5


@lru_cache(maxsize=4096)
def plain_name(title: str) -> str:
    """Ad ID is ad_id. What follows a dot is the user's own key, as in features.Colour, and keeps its case,
    unless the whole title is in capitals."""
    field, dot, key = (title.lower() if title.isupper() else title).strip().partition(".")
    return re.sub(r"[\s-]+", "_", field.strip().lower()) + dot + key.strip()


def refuse_repeats(titles: Iterable[str]) -> None:
    for name, count in Counter(map(plain_name, titles)).items():
        if name and count > 1:
            raise InvalidInput(f"{count} columns are named {name!r}. Rename or remove all but one.")


@dataclass(frozen=True)
class Chunk:
    batch: pa.RecordBatch  # under the titles as they were written; empty cells are null
    numbers: Array
    unit: str  # what `numbers` counts: "row", "line" or "record"

    def __len__(self) -> int:
        return len(self.numbers)

    @cached_property
    def columns(self) -> dict[str, pa.Array]:
        """By plain name. A column with no title, such as an exported index, is left out."""
        named = zip(map(plain_name, self.batch.schema.names), self.batch.columns, strict=True)
        return {name: column for name, column in named if name}

    def where(self, row: int) -> str:
        return f"{self.unit} {self.numbers[row]}"

    def refuse(self, name: str, bad: Array, cause: str) -> None:
        """Raise for the first row that `bad` marks, if any, quoting its cell in the named column."""
        if bad.any():
            row = int(bad.argmax())
            value = self.columns[name][row].as_py() if name in self.columns else None
            shown = "empty" if value is None else repr(str(value)[:60])
            raise InvalidInput(f"{self.where(row)}: {name} is {shown}, {cause}")


def look_alikes(ids: Iterable[str], plural: str) -> list[str]:
    """A sentence for each of the first few such pairs."""
    first: dict[str, str] = {}
    pairs = ((first.setdefault(normalize("NFKC", own).casefold().strip(" ."), own), own) for own in dict.fromkeys(ids))
    return [f"{twin!a} and {own!a} look alike, and count as two {plural}." for twin, own in pairs if twin != own][
        :_MOST_LOOK_ALIKES
    ]
