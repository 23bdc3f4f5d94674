"""Passes a topic's batches to a handler, and keeps the offsets of what has been handled."""

from collections.abc import Callable, Collection, Iterator, Mapping

from stream_bandit.kafka.broker import BrokerUnavailable, Messages, Reader

_MOST_EMPTY_READS, _WAIT_S = 100, 0.1


class Feed:
    """A reader with a handler. `next_offsets` moves only after the handler has returned."""

    def __init__(self, reader: Reader, handle: Callable[[Messages], None], batch_size: int) -> None:
        self.next_offsets: dict[int, int] = {}
        self.out_of_range = False
        self._reader, self._handle, self._batch_size = reader, handle, batch_size
        self._unhandled: Messages | None = None

    def assign(self, offsets: Mapping[int, int]) -> None:
        self._rewind_unhandled(offsets)
        self.next_offsets.update(offsets)
        self._reader.assign(offsets)

    def unassign(self, partitions: Collection[int]) -> None:
        self._rewind_unhandled(partitions)
        self._reader.unassign(partitions)
        self.next_offsets = {p: offset for p, offset in self.next_offsets.items() if p not in partitions}

    def _rewind_unhandled(self, except_partitions: Collection[int]) -> None:
        """Drop a batch whose handler raised, and have its messages read again."""
        if self._unhandled is not None:
            self._reader.assign({p: at for p, at in self.next_offsets.items() if p not in except_partitions})
            self._unhandled = None

    def handle_batch(self, timeout_s: float = 0) -> int:
        """Handle one batch, and return its size. If the handler raises, it gets the same batch next time."""
        if self._unhandled is None:
            self._unhandled = self._reader.read(self._batch_size, timeout_s)
        messages = self._unhandled
        if messages.values:
            self._handle(messages)
        self._unhandled = None
        self.out_of_range |= messages.out_of_range
        for partition, offset in messages.reached.items():
            if partition in self.next_offsets:
                self.next_offsets[partition] = max(self.next_offsets[partition], offset)
        return len(messages)

    def lag(self, ends: list[int]) -> dict[int, int]:
        """Return how many offsets each assigned partition is behind these ends."""
        return {p: max(0, ends[p] - offset) for p, offset in self.next_offsets.items() if p < len(ends)}

    def has_reached(self, ends: list[int]) -> bool:
        return not any(self.lag(ends).values())

    def handle_until(self, ends: list[int]) -> Iterator[None]:
        """Handle every message before these offsets, and yield after each read."""
        empty_reads = 0
        while not self.has_reached(ends):
            empty_reads = 0 if self.handle_batch(_WAIT_S) else empty_reads + 1
            if empty_reads > _MOST_EMPTY_READS or self.out_of_range:
                raise BrokerUnavailable("Kafka stopped answering before a topic had been read to its end.")
            yield

    def close(self) -> None:
        self._reader.close()
