"""Reads the dead letters, and sends those that can now be used back to their topics."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from stream_bandit.engine import parse_ad
from stream_bandit.errors import InvalidInput
from stream_bandit.kafka.standalone import Publisher, TopicReader
from stream_bandit.kafka.topics import check_topics
from stream_bandit.settings import Role, Settings
from stream_bandit.timing import SystemClock
from stream_bandit.wire import Codec

RESENT = "re-sent"
_SOURCES: tuple[Role, ...] = ("catalog", "requests", "clicks", "renders")


@dataclass(frozen=True)
class DeadLetter:
    role: Role | None  # None if it names none of this deployment's input topics
    headers: dict[str, str]
    time: int
    key: bytes | None
    value: bytes | None

    def header(self, name: str) -> str:
        return self.headers.get(name, "")


def read_dead_letters(settings: Settings) -> Iterator[DeadLetter]:
    partitions = check_topics(settings, "dead-letters")["dead-letters"]
    roles = {settings.topic(role): role for role in _SOURCES}
    with TopicReader(settings, "dead-letters", partitions) as reader:
        for batch in reader.to_end({}):
            for row, (time, value) in enumerate(zip(batch.timestamps().tolist(), batch.values, strict=True)):
                headers = {name: text.decode(errors="replace") for name, text in batch.headers(row) if text is not None}
                if row in batch.unreadable:
                    headers = {"reason": f"the dead letter itself is unreadable: {batch.unreadable[row].reason}"}
                key = None if "key_added" in headers else batch.key(row)
                yield DeadLetter(roles.get(headers.get("topic", "")), headers, time, key, value)


def resend(settings: Settings, letters: Iterable[DeadLetter]) -> Counter[str]:
    """Send usable letters back, and return how many were re-sent and how many were left for each cause."""
    codec, publisher = Codec.from_settings(settings), Publisher(settings)
    results: Counter[str] = Counter()
    seen = set()
    for letter in letters:
        # A crash between a dead letter and the next checkpoint writes it twice.
        if (place := tuple(map(letter.header, ("topic", "partition", "offset")))) in seen:
            continue
        seen.add(place)
        if letter.role is None:
            results["not from this deployment's topics"] += 1
        elif fault := _fault_of(letter, codec):
            results[fault] += 1
        else:
            # With its old timestamp, a request that nobody waits for any more is stale and teaches nothing.
            publisher.send(letter.role, letter.value, letter.key, timestamp=max(0, letter.time))
            results[RESENT] += 1
    publisher.flush()
    return results


def _fault_of(letter: DeadLetter, codec: Codec) -> str | None:
    if letter.value is None or "truncated_from" in letter.headers:
        return "its bytes were not kept whole"
    if letter.role == "catalog":
        try:
            parse_ad(codec.decode_record("ad", letter.value))
        except InvalidInput as error:
            return str(error)
        return None
    values, now = [letter.value], SystemClock().now_ms()
    kind = "render" if letter.role == "renders" else "click"
    decoded, _ = codec.requests(values, now) if letter.role == "requests" else codec.events(kind, values, now)
    return next((cause for _, cause in decoded.rejected), None)
