"""A log from a deployment's own topics. It joins no group, commits no offset and writes to no topic."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.compute as pc

from stream_bandit import limits
from stream_bandit.backtest.log import (
    ALL_TIME,
    CatalogHistory,
    Log,
    Period,
    Progress,
    count_values,
    no_progress,
    notes_of,
)
from stream_bandit.backtest.sources.external_sort import ExternalSort
from stream_bandit.backtest.sources.join import impressions_in, joined, rendered, rewards_of
from stream_bandit.engine import BEFORE_TIME, Reason
from stream_bandit.errors import InvalidInput
from stream_bandit.kafka.broker import places_of, receipts_of
from stream_bandit.kafka.standalone import TopicReader
from stream_bandit.kafka.topics import Cluster, check_topics
from stream_bandit.service.catalog import AdChange, changes_in
from stream_bandit.settings import Role, Settings
from stream_bandit.timing import SystemClock
from stream_bandit.wire import Codec

_UNUSED = ["expires_at", "reply_partition", "reason", "policy", "model_version", "decided_at", "epoch", "campaign_id"]


class _Topics:
    """Reads each topic to its end, and notes what was unreadable or already removed by retention."""

    def __init__(self, settings: Settings, partitions: Mapping[Role, int], period: Period, progress: Progress) -> None:
        self._settings, self._period, self._progress = settings, period, progress
        self._partitions = partitions
        self._codec = Codec.from_settings(settings)
        self.notes: Counter[str] = Counter()
        # If retention has trimmed a topic, this is the time from which all its records remain.
        self.complete_since: dict[Role, int] = {}

    def _records(self, role: Role, kind: str, now_ms: int | None) -> Iterator[pa.RecordBatch]:
        with TopicReader(self._settings, role, self._partitions[role]) as reader:
            spans, since = dict(enumerate(reader.spans())), self._period.start - limits.MAX_AHEAD_MS
            starts = reader.offsets_at(since) if since > 0 else {}
            trimmed = {at for at, (oldest, _) in spans.items() if oldest > 0 and starts.get(at, oldest) == oldest}
            read, total = 0, sum(end - max(oldest, starts.get(at, 0)) for at, (oldest, end) in spans.items())
            for messages in reader.to_end(starts):
                records, rows, rejected = self._codec.decode(kind, messages.values, now_ms)
                self.notes[f"Messages in {role} that could not be read: {{}}."] += len(rejected)
                partition, offset = messages.partitions[rows], messages.offsets[rows]
                times = records["time"].view(pa.int64())
                for at in trimmed.intersection(partition.tolist()):
                    oldest = times[int((partition == at).argmax())].as_py()
                    self.complete_since[role] = max(oldest, self.complete_since.get(role, oldest))
                    trimmed.remove(at)
                records = records.set_column(records.schema.get_field_index("time"), "time", times)
                yield records.append_column("order", pa.array(receipts_of(partition, offset)))
                read += len(messages)
                self._progress(f"Reading {role}", read, total)
            self.notes[f"Partitions of {role} that retention has emptied: {{}}."] += len(trimmed)

    def decisions(self) -> Iterator[pa.RecordBatch]:
        for records in self._records("decisions", "decision", None):
            drawn = pc.is_in(records["reason"], pa.array([Reason.policy.name, Reason.floor.name]))
            shown = pc.and_(drawn, records["ad_id"].is_valid())
            propensity = records["propensity"].to_numpy()
            if (bad := shown.to_numpy(zero_copy_only=False) & ~((propensity > 0) & (propensity <= 1))).any():
                partition, offset = places_of(records["order"].to_numpy()[bad.argmax()])
                raise InvalidInput(
                    f"{self._settings.topic('decisions')}[{partition}] at offset {offset}: "
                    "the propensity must be above 0 and at most 1."
                )
            within = self._period.holds(records["time"].to_numpy())
            yield records.drop_columns(_UNUSED).append_column("shown", shown).filter(within)

    def clicks(self, now_ms: int) -> Iterator[pa.RecordBatch]:
        return self._records("clicks", "click", now_ms)

    def renders(self, now_ms: int) -> Iterator[pa.RecordBatch]:
        return self._records("renders", "render", now_ms)

    def catalog(self) -> Iterator[AdChange]:
        with TopicReader(self._settings, "catalog", 1) as reader:
            self.notes["Changes to the catalog that retention has removed: {}."] += reader.spans()[0][0]
            for messages in reader.to_end({}):
                changes, rejected = changes_in(messages, self._codec)
                self.notes["Messages in catalog that could not be read: {}."] += len(rejected)
                yield from changes.values()


def _renders_warning(settings: Settings) -> str | None:
    """Warn if renders were sent but are not being read, since every undisplayed ad would then look like a miss."""
    if settings.renders or "renders" in settings.model_fields_set:
        return None
    partitions = Cluster(settings.model_copy(update={"renders": True})).partitions().get("renders", 0)
    with TopicReader(settings, "renders", partitions) as reader:
        if not any(end for _, end in reader.spans()):
            return None
    return f"{settings.topic('renders')} holds renders. Pass --renders or --no-renders, as the workers had."


@contextmanager
def open_topics(
    settings: Settings,
    period: Period = ALL_TIME,
    progress: Progress = no_progress,
    now_ms: int | None = None,
    partitions: Mapping[Role, int] | None = None,
) -> Iterator[Log]:
    """Open a deployment's topics as a log.

    `now_ms` is the time up to which every click has reached its topic. If `partitions` gives each topic's number of
    partitions, the topics are not checked.
    """
    optional: list[Role] = ["renders"] if settings.renders else []
    topics = _Topics(
        settings, partitions or check_topics(settings, "catalog", "decisions", "clicks", *optional), period, progress
    )
    now_ms = SystemClock().now_ms() if now_ms is None else now_ms
    with TemporaryDirectory(prefix="stream-bandit-") as folder:
        # Decisions are read first, so that the clicks and ads read afterwards cover all of them.
        decisions = ExternalSort(Path(folder, "decisions"), topics.decisions())
        clicks = ExternalSort(Path(folder, "clicks"), topics.clicks(now_ms))
        catalog = CatalogHistory(topics.catalog())
        impressions = partial(impressions_in, decisions)
        if settings.renders:
            events = {"rendered": ExternalSort(Path(folder, "renders"), topics.renders(now_ms)), "clicked": clicks}
            matched = [
                ExternalSort(Path(folder, name), rewards_of(impressions(), rows, settings.window_s))
                for name, rows in events.items()
            ]
            impressions = partial(rendered, decisions, *matched)
        complete_since = max(topics.complete_since.get(role, BEFORE_TIME) for role in ("clicks", "renders"))
        known = Period(complete_since, now_ms - round(settings.window_s * 1000) + 1)
        counts: Counter[str] = Counter()
        shown: Counter[str] = Counter()

        def counted() -> Iterator[pa.RecordBatch]:
            for block in impressions():
                times = block["time"].to_numpy()
                counts.update(all=len(block), open=int((times >= known.end).sum()))
                used = block.select(["ad_id", "bid_micros"]).filter(known.holds(times))
                shown.update(count_values(used["ad_id"]))
                counts.update(priced=len(used) - used["bid_micros"].null_count)
                progress("Joining", counts["all"], decisions.rows)
                yield block

        rewards = ExternalSort(Path(folder, "rewards"), rewards_of(counted(), clicks, settings.window_s))

        def blocks() -> Iterator[pa.RecordBatch]:
            for block in joined(impressions(), rewards):
                if (wanted := known.holds(block["time"].to_numpy())).any():
                    yield block.filter(wanted)

        topics.notes["Impressions left out, as their click window is still open: {}."] = counts["open"]
        expired = counts["all"] - counts["open"] - shown.total()
        topics.notes["Impressions left out, as retention may have removed their clicks: {}."] = expired
        totals = {"impressions": counts["all"], "clicks": rewards.rows}
        name, notes = settings.topic("decisions"), notes_of(topics.notes)
        warning = None if partitions else _renders_warning(settings)
        yield Log(
            name,
            blocks,
            shown.total(),
            catalog,
            shown,
            notes,
            priced=counts["priced"] > 0,
            warning=warning,
            totals=totals,
        )
