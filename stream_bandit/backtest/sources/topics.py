"""A log from a deployment's own topics. It joins no group, commits no offset and writes to no topic."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import ValidationError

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
from stream_bandit.backtest.reading import Reading
from stream_bandit.backtest.sources.external_sort import ExternalSort
from stream_bandit.backtest.sources.join import impressions_in, joined, rendered, rewards_of
from stream_bandit.engine import BEFORE_TIME, Options, Reason
from stream_bandit.errors import InvalidInput, explain
from stream_bandit.kafka.broker import places_of, receipts_of
from stream_bandit.kafka.standalone import TopicReader
from stream_bandit.kafka.topics import Cluster, check_topics
from stream_bandit.service.catalog import AdChange, changes_in
from stream_bandit.settings import Role, Settings
from stream_bandit.times import iso_time
from stream_bandit.timing import SystemClock
from stream_bandit.wire import Codec

_UNUSED = ["expires_at", "reply_partition", "reason", "policy", "model_version", "decided_at", "epoch", "campaign_id"]
_SETTINGS = {"window_ms": "window_s", "renders": "renders", "timezone": "timezone"}  # By the decision's field.
_MOST_NAMES = 1000


class _Topics:
    """Reads each topic to its end, and notes what was unreadable or already removed by retention."""

    def __init__(self, settings: Settings, partitions: Mapping[Role, int], period: Period, progress: Progress) -> None:
        self._settings, self._period, self._progress = settings, period, progress
        self._partitions = partitions
        self._codec = Codec.from_settings(settings)
        self.notes: Counter[str] = Counter()
        self.repeats = 0
        # If retention has trimmed a topic, this is the time from which all its records remain.
        self.complete_since: dict[Role, int] = {}
        # Each value of a setting that the decisions record, with the time of the latest that has it.
        self.recorded: dict[str, dict[Any, int]] = {name: {} for name in _SETTINGS.values()}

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
            records = records.append_column("shown", shown).filter(within)
            self.repeats += pc.equal(records["reason"], Reason.retry.name).true_count
            self._note_settings(records)
            yield records.drop_columns([*_UNUSED, *_SETTINGS])

    def _note_settings(self, records: pa.RecordBatch) -> None:
        for field, name in _SETTINGS.items():
            for value in pc.unique(records[field]).drop_null().to_pylist():
                latest = pc.max(records["time"].filter(pc.equal(records[field], value))).as_py()
                seen, value = self.recorded[name], value / 1000 if field == "window_ms" else value
                seen[value] = max(latest, seen.get(value, latest))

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


def _as_recorded(settings: Settings, recorded: dict[str, dict[Any, int]]) -> tuple[Settings, list[str], list[str]]:
    """Return the settings with the workers' own in place of those not given, and then any notes and flaws."""
    learned, notes, flaws = {}, [], []
    for name, seen in recorded.items():
        flag, values = f"--{name.replace('_', '-')}", " and ".join(map(str, sorted(seen)))
        if name in settings.model_fields_set:
            if seen.keys() - {given := getattr(settings, name)}:
                notes.append(f"The workers' {name} was {values}, and {given} is used, as {flag} says.")
        elif seen:
            # Every row is held to the shortest window, so that all have the same chance of a click.
            learned[name] = min(seen) if name == "window_s" else max(seen, key=seen.__getitem__)
            try:
                Options.model_validate({name: learned[name]})
            except ValidationError as error:
                raise InvalidInput(f"The decisions hold a setting that cannot be used: {explain(error)}.") from None
            if len(seen) > 1 and name == "window_s":
                notes.append(f"The workers' window_s was {values} at different times, and the shortest is used.")
            elif len(seen) > 1:
                change = iso_time(sorted(seen.values())[-2] + 1)
                flaws.append(f"The workers' {name} changed during the log. Start after that, with --from {change}.")
    return settings.model_copy(update=learned), notes, flaws


def _unread_renders(settings: Settings) -> list[str]:
    """Return a flaw if renders were sent but are not being read, since every undisplayed ad would look like a miss.

    This is for decisions that do not say whether the workers read them.
    """
    if "renders" in settings.model_fields_set:
        return []
    partitions = Cluster(settings.model_copy(update={"renders": True})).partitions().get("renders", 0)
    with TopicReader(settings, "renders", partitions) as reader:
        if not any(end for _, end in reader.spans()):
            return []
    return [f"{settings.topic('renders')} holds renders. Pass --renders or --no-renders, as the workers had."]


class _Census:
    """Counts the impressions as they go by. Those in the `known` period have their clicks, and make up the log."""

    def __init__(self, known: Period) -> None:
        self.known = known
        self.all = self.open = self.priced = self.users = 0
        self.shown: Counter[str] = Counter()
        self.reading = Reading()

    def add(self, block: pa.RecordBatch) -> None:
        times, reading = block["time"].to_numpy(), self.reading
        self.all += len(block)
        self.open += int((times >= self.known.end).sum())
        if not (wanted := self.known.holds(times)).any():
            return
        used = block.select(["ad_id", "bid_micros", "user_id"]).filter(wanted)
        self.shown.update(count_values(used["ad_id"]))
        self.priced += len(used) - used["bid_micros"].null_count
        self.users += len(used) - used["user_id"].null_count
        reading.start, reading.end = reading.start or int(times[wanted][0]), int(times[wanted][-1])
        if len(reading.features) < _MOST_NAMES:
            names = [name for own in ("context", "numbers", "tags") for name in pc.unique(block[own].keys).to_pylist()]
            reading.features = sorted({*reading.features, *names})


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
    counts = dict(partitions or check_topics(settings, "catalog", "decisions", "clicks"))
    topics = _Topics(settings, counts, period, progress)
    now_ms = SystemClock().now_ms() if now_ms is None else now_ms
    with TemporaryDirectory(prefix="stream-bandit-") as folder:
        # Decisions are read first, so that the clicks and ads read afterwards cover all of them.
        decisions = ExternalSort(Path(folder, "decisions"), topics.decisions())
        settings, notes, flaws = _as_recorded(settings, topics.recorded)
        if settings.renders and "renders" not in counts:
            counts |= check_topics(settings, "renders")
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
        census = _Census(known)

        def counted() -> Iterator[pa.RecordBatch]:
            for block in impressions():
                census.add(block)
                progress("Joining", census.all, decisions.rows)
                yield block

        outcomes: Counter[str] = Counter()
        credited = rewards_of(counted(), clicks, settings.window_s, settings.invalid_click_factor, outcomes)
        rewards = ExternalSort(Path(folder, "rewards"), credited)
        topics.notes["Invalid clicks, which count as no click: {}."] = outcomes["invalid_clicks"]

        def blocks() -> Iterator[pa.RecordBatch]:
            for block in joined(impressions(), rewards):
                if (wanted := known.holds(block["time"].to_numpy())).any():
                    yield block.filter(wanted)

        rows, reading = census.shown.total(), census.reading
        topics.notes["Impressions left out, as their click window is still open: {}."] = census.open
        expired = census.all - census.open - rows
        topics.notes["Impressions left out, as retention may have removed their clicks: {}."] = expired
        if rows and "window_s" not in settings.model_fields_set:  # A window that was learned counts as set.
            notes.append("The decisions do not record the workers' window. Pass --window-s if it was not the default.")
        reading.rows, reading.ads, reading.window_s = rows, len(census.shown), settings.window_s
        reading.clicks = sum(int(known.holds(block["time"].to_numpy()).sum()) for block in rewards)
        reading.repeats = topics.repeats
        yield Log(
            settings.topic("decisions"),
            blocks,
            rows,
            catalog,
            census.shown,
            notes_of(topics.notes) + notes,
            reading,
            {name: getattr(settings, name) for name in _SETTINGS.values()},
            flaws + ([] if partitions else _unread_renders(settings)),
            priced=census.priced > 0,
            clustered=census.users > 0,
            totals={"impressions": census.all, "clicks": rewards.rows},
        )
