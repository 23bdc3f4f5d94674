"""Reads and changes the catalog from outside a worker."""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from stream_bandit.admin.ad_changes import LoadPlan, plan_load
from stream_bandit.admin.ad_file import read_edits
from stream_bandit.engine import Ad, parse_ad, read_checkpoint
from stream_bandit.errors import InvalidInput, StreamBanditError
from stream_bandit.kafka.standalone import Publisher, TopicReader
from stream_bandit.kafka.topics import check_topics
from stream_bandit.service.catalog import changes_in
from stream_bandit.settings import Settings
from stream_bandit.store import Store
from stream_bandit.tables import Note, naming_file
from stream_bandit.times import DateOrder
from stream_bandit.timing import SystemClock
from stream_bandit.wire import Codec


class _TopicChanges(NamedTuple):
    ads: dict[str, Ad | None]  # None stands for a removed ad.
    first_kept: int  # The topic's oldest offset.
    end: int  # The offset from which to read later changes.


def current_ads(settings: Settings) -> dict[str, Ad]:
    """Return the checkpointed ads, which outlive the topic's retention, with the topic's later changes applied."""
    return _read_catalog(settings)[0]


def publish_ads(settings: Settings, ads: Iterable[Ad] = (), removed: Iterable[str] = ()) -> None:
    """Write these ads, and a tombstone for each removed id, to the catalog topic."""
    _send(settings, _encoded(Codec.from_settings(settings), ads) | dict.fromkeys(removed))


def load_ads(
    settings: Settings, path: Path, *, replace: bool, dry_run: bool, date_order: DateOrder | None, note: Note
) -> LoadPlan:
    """Apply a file to the catalog, and return what that changed. If any row is refused, nothing is written."""
    with _loading_nothing(path):
        edits = read_edits(path, lambda: _timezone(settings, note), date_order, note)
    catalog, topic = _read_catalog(settings)
    if topic.first_kept and not settings.database and not replace and any(e.ad_id not in catalog for e in edits):
        raise InvalidInput(
            f"{settings.topic('catalog')} has lost its oldest records, so an ad that seems new may have fields that "
            "only the database knows. Pass --database, or pass --replace if each row is a whole ad."
        )
    with _loading_nothing(path):
        plan = plan_load(edits, catalog, replace)
        # Writing unchanged ads too lets --replace fill a topic that has lost them.
        written = [change.new for change in (*plan.added, *plan.changed, *(plan.unchanged if replace else ()))]
        # A dry run encodes without the registry, where it would otherwise register the schema.
        values = _encoded(Codec() if dry_run else Codec.from_settings(settings), written)
    if values and not dry_run:
        if not replace and (raced := values.keys() & _topic_changes(settings, topic.end).ads.keys()):
            raise StreamBanditError(
                f"Someone else changed the ad {min(raced)!r} while this file was being checked. "
                "Nothing was loaded. Run the command again."
            )
        _send(settings, values)
    return plan


@contextmanager
def _loading_nothing(path: Path) -> Iterator[None]:
    try:
        with naming_file(path):
            yield
    except InvalidInput as error:
        raise InvalidInput(f"{str(error).rstrip('.')}. Nothing was loaded.") from None


def _read_catalog(settings: Settings) -> tuple[dict[str, Ad], _TopicChanges]:
    check_topics(settings, "catalog")
    stored: dict[str, Ad | None] = {}
    offset = 0
    if settings.database:
        with closing(Store(settings.database, settings.prefix)) as store:
            store.check()
            records, offset = store.catalog()
        stored = {ad_id: parse_ad(record) for ad_id, record in records.items()}
    topic = _topic_changes(settings, offset)
    return {ad_id: ad for ad_id, ad in (stored | topic.ads).items() if ad is not None}, topic


def _topic_changes(settings: Settings, offset: int) -> _TopicChanges:
    ads: dict[str, Ad | None] = {}
    codec = Codec.from_settings(settings)
    with TopicReader(settings, "catalog", 1) as reader:
        [(first_kept, end)] = reader.spans()
        for batch in reader.to_end({0: offset}) if offset != end else ():
            changes, _ = changes_in(batch, codec)  # The workers send the rest to dead letters.
            ads.update((ad_id, ad) for _, ad_id, ad in changes.values())
    return _TopicChanges(ads, first_kept, end)


def _encoded(codec: Codec, ads: Iterable[Ad]) -> dict[str, bytes | None]:
    """Encode every ad before any is sent, so that a bad one loads nothing."""
    codec.prepare("ad")
    values: dict[str, bytes | None] = {}
    for ad in ads:
        try:
            values[ad.ad_id] = codec.encode_record("ad", ad.record())
        except InvalidInput as error:
            raise InvalidInput(f"the ad {ad.ad_id!r} cannot be written: {error}") from None
    return values


def _send(settings: Settings, values: dict[str, bytes | None]) -> None:
    publisher = Publisher(settings)
    for ad_id, value in values.items():
        publisher.send("catalog", value, ad_id, partition=0)
    publisher.flush()


def _timezone(settings: Settings, note: Note) -> str:
    """Return the workers' time zone or, if none is stored, the one in these settings. `note` is told which."""
    stored, is_given = _stored_timezone(settings), "timezone" in settings.model_fields_set
    if stored is None:
        reason = "No worker has stored its time zone yet" if settings.database else "No --database was given"
        source = ", as given" if is_given else f". {reason}, so pass --timezone if the workers have another"
    elif is_given and stored != settings.timezone:
        source = f", the workers' time zone, and not the {settings.timezone} given here"
    else:
        source = ", the workers' time zone"
    note(f"Dates and times with no offset were read in {stored or settings.timezone}{source}.")
    return stored or settings.timezone


def _stored_timezone(settings: Settings) -> str | None:
    """Return the zone of the running workers or, if they differ or none runs, of the newest checkpoint."""
    if not settings.database:
        return None
    with closing(Store(settings.database, settings.prefix)) as store:
        store.check()
        zones = {worker.settings["timezone"] for worker in store.running_workers(SystemClock().now_ms())}
        if len(zones) != 1 and (state := store.newest_state()):
            zones = {read_checkpoint(state, ())["options"]["timezone"]}
    return str(zones.pop()) if len(zones) == 1 else None
