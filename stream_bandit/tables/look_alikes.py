"""Ids are exact everywhere, but two that differ only in case or accents' encoding are likely a slip of the hand."""

from collections.abc import Iterable
from unicodedata import normalize

_MOST = 5


def look_alikes(ids: Iterable[str], plural: str) -> list[str]:
    """A sentence for each of the first few such pairs."""
    first: dict[str, str] = {}
    pairs = ((first.setdefault(normalize("NFKC", own).casefold().strip(" ."), own), own) for own in dict.fromkeys(ids))
    return [f"{twin!a} and {own!a} look alike, and count as two {plural}." for twin, own in pairs if twin != own][
        :_MOST
    ]
