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
    """Return a column's title as a field name: "Ad ID" becomes ad_id.

    What follows a dot is the user's own key, as in features.Colour. It keeps its case, unless the whole title is in
    capitals.
    """
    field, dot, key = (title.lower() if title.isupper() else title).strip().partition(".")
    return re.sub(r"[\s-]+", "_", field.strip().lower()) + dot + key.strip()


def refuse_repeats(titles: Iterable[str]) -> None:
    for name, count in Counter(map(plain_name, titles)).items():
        if name and count > 1:
            raise InvalidInput(f"{count} columns are named {name!r}. Rename or remove all but one.")


@dataclass(frozen=True)
class Chunk:
    batch: pa.RecordBatch  # Its titles are as they were written, and its empty cells are null.
    numbers: Array  # Each row's number in the file, from 1.
    unit: str  # What `numbers` counts: "row", "line" or "record".

    def __len__(self) -> int:
        return len(self.numbers)

    @cached_property
    def columns(self) -> dict[str, pa.Array]:
        """The columns by plain name. One with no title, such as an exported index, is left out."""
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
    """Return a sentence for each of the first few pairs of ids that differ only in case or in accents' encoding.

    Ids are exact everywhere, so such a pair is probably a typing mistake.
    """
    first_spelling: dict[str, str] = {}
    sentences = []
    for spelling in dict.fromkeys(ids):
        first = first_spelling.setdefault(normalize("NFKC", spelling).casefold().strip(" ."), spelling)
        if first != spelling:
            sentences.append(f"{first!a} and {spelling!a} look alike, and count as two {plural}.")
    return sentences[:_MOST_LOOK_ALIKES]
