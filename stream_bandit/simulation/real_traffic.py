"""Tells a deployment that has had only made-up requests from one that has had real ones."""

import re
from contextlib import closing

from stream_bandit.errors import StreamBanditError
from stream_bandit.kafka.standalone import TopicReader
from stream_bandit.settings import Settings
from stream_bandit.store import Store
from stream_bandit.wire import Codec

# The ids that `simulate` and `request` give their requests.
_MADE_UP = re.compile(r"sim-[0-9a-f]{8}-(?P<number>[0-9]+)|test-[0-9a-f]{32}")


class RealTraffic(StreamBanditError):
    def __init__(self, finding: str) -> None:
        super().__init__(
            f"{finding} Made-up traffic would spend its budgets and teach its model. "
            "Use a deployment of its own (see --prefix), or pass --allow-real-traffic."
        )


def is_made_up(request_id: str) -> bool:
    return _MADE_UP.fullmatch(request_id) is not None


def count_made_up_requests(settings: Settings, partitions: int) -> int:
    """Return how many requests the deployment has ever had. Raises RealTraffic unless all are known to be made up.

    A run numbers its requests on from this count. So the highest number in the topic says how many made-up requests
    there have been, which accounts for those that retention has since removed.
    """
    topic, codec = settings.topic("requests"), Codec.from_settings(settings)
    answered = 0
    if settings.database:  # It outlives a topic that was deleted and created again.
        with closing(Store(settings.database, settings.prefix)) as store:
            store.check()
            answered = store.totals()["requests"]

    kept = highest_number = sent_by_hand = 0
    with TopicReader(settings, "requests", partitions) as reader:
        ever = max(answered, sum(end for _, end in reader.spans()))
        for batch in reader.to_end({}):
            decoded = codec.decode("request", batch.values)
            if decoded.rejected:
                _, cause = decoded.rejected[0]
                raise RealTraffic(f"This deployment may be real: {topic} holds unreadable requests ({cause}).")
            kept += len(batch)
            for request_id in decoded.records["request_id"].to_pylist():
                if (made_up := _MADE_UP.fullmatch(request_id)) is None:
                    raise RealTraffic(
                        f"This deployment has had real traffic: {topic} holds requests from another sender."
                    )
                highest_number = max(highest_number, int(made_up["number"] or 0))
                sent_by_hand += made_up["number"] is None
    if ever > max(kept, highest_number + sent_by_hand):
        raise RealTraffic(
            f"This deployment may have had real traffic: {topic} no longer holds {ever - kept:,} earlier requests."
        )
    return ever
