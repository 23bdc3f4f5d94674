"""Reads and changes the catalog from outside a worker."""

from collections.abc import Iterable
from contextlib import closing

from stream_bandit.engine import Ad, parse_ad
from stream_bandit.kafka.standalone import Publisher, TopicReader
from stream_bandit.kafka.topics import check_topics
from stream_bandit.service.catalog import changes_in
from stream_bandit.settings import Settings
from stream_bandit.store import Store
from stream_bandit.wire import Codec


def current_ads(settings: Settings) -> dict[str, Ad]:
    """Return the checkpointed ads, which outlive the topic's retention, with the topic's later changes applied."""
    check_topics(settings, "catalog")
    ads: dict[str, Ad | None] = {}
    offset = 0
    if settings.database:
        with closing(Store(settings.database, settings.prefix)) as store:
            store.check()
            records, offset = store.catalog()
        ads = {ad_id: parse_ad(record) for ad_id, record in records.items()}
    codec = Codec.from_settings(settings)
    with TopicReader(settings, "catalog", 1) as reader:
        for batch in reader.to_end({0: offset}):
            changes, _ = changes_in(batch, codec)  # The workers send the rest to dead letters.
            ads.update((ad_id, ad) for _, ad_id, ad in changes.values())
    return {ad_id: ad for ad_id, ad in ads.items() if ad is not None}


def publish_ads(settings: Settings, ads: Iterable[Ad] = (), removed: Iterable[str] = ()) -> None:
    """Write these ads, and a tombstone for each removed id, to the catalog topic."""
    codec = Codec.from_settings(settings)
    codec.prepare("ad")
    # All are encoded before any is sent, so that a bad one loads nothing.
    values: dict[str, bytes | None] = {ad.ad_id: codec.encode_record("ad", ad.record()) for ad in ads}
    publisher = Publisher(settings)
    for ad_id, value in (values | dict.fromkeys(removed)).items():
        publisher.send("catalog", value, ad_id, partition=0)
    publisher.flush()
