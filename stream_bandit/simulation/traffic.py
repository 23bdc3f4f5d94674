"""Simulates an ad server and its users against real topics, and tells such made-up traffic from real traffic."""

import heapq
import re
import time
import uuid
from collections import Counter
from collections.abc import Callable
from contextlib import closing

from stream_bandit.errors import StreamBanditError
from stream_bandit.kafka.standalone import Publisher, TopicReader
from stream_bandit.settings import Role, Settings
from stream_bandit.simulation.audience import Audience
from stream_bandit.store import Store
from stream_bandit.wire import Codec

_TICK_S = 0.02
_MOST_IN_ONE_TICK = 2_000
# No new request is sent while this many are waiting for an answer or for their timeout.
_MOST_UNANSWERED = 4_000
# These are the ids that `simulate` and `request` give their requests.
_MADE_UP = re.compile(r"sim-[0-9a-f]{8}-(?P<number>[0-9]+)|test-[0-9a-f]{32}")


class Traffic:
    """Sends requests at `rate` a second, reads their decisions, and sends the audience's renders and clicks."""

    def __init__(
        self,
        settings: Settings,
        decisions: TopicReader,
        audience: Audience,
        rate: float,
        timeout_s: float,
        earlier_requests: int = 0,
    ) -> None:
        """Requests are numbered on from `earlier_requests`, all of which must be known to have been made up."""
        self.has_seen_real_traffic = False
        self._earlier_requests = earlier_requests
        self.sent = self.answered = self.abandoned = 0
        self.shown: Counter[str] = Counter()
        self.clicked: Counter[str] = Counter()
        self._decisions, self._audience, self._rate, self._timeout_s = decisions, audience, rate, timeout_s
        self._codec, self._publisher = Codec.from_settings(settings), Publisher(settings)
        self._renders = "renders" in settings.roles()
        self._run = uuid.uuid4().hex[:8]  # Request ids must differ from every other run's, whatever the seed.
        self._unanswered: dict[str, float] = {}
        self._clicks_due: list[tuple[float, str, str]] = []
        for kind in ("request", "click", *["render"] * self._renders):
            self._codec.prepare(kind)
        decisions.skip_to_end()

    @property
    def is_settled(self) -> bool:
        """Whether every request has been answered or given up, and every click sent."""
        return not self._unanswered and not self._clicks_due

    def run(self, until: Callable[[], bool], total: float = float("inf")) -> None:
        """Send requests until there have been `total`, and react to decisions until told to stop."""
        due, last = 0.0, time.monotonic()
        while not until():
            now = time.monotonic()
            due, last = min(due + (now - last) * self._rate, _MOST_IN_ONE_TICK), now
            count = int(max(0, min(due, total - self.sent, _MOST_UNANSWERED - len(self._unanswered))))
            due -= count
            self._request(count)
            self._react()
            self._click()
            self._give_up()
            self._publisher.check()
        self._publisher.flush()

    def _request(self, count: int) -> None:
        now = time.time()
        for visit in self._audience.visit(count):
            self.sent += 1
            request_id = f"sim-{self._run}-{self._earlier_requests + self.sent}"
            self._unanswered[request_id] = now
            value = self._codec.encode_record("request", {"request_id": request_id, "time": int(now * 1000), **visit})
            self._publisher.send("requests", value, visit["user_id"])

    def _react(self) -> None:
        time.sleep(_TICK_S)  # Waiting makes requests go out, and decisions come in, in batches.
        if not (values := self._decisions.poll(0).values):
            return
        records = self._codec.decode("decision", values).records
        request_ids = records["request_id"].to_pylist()
        self.has_seen_real_traffic |= not all(map(_is_made_up, request_ids))
        decided = zip(request_ids, records["ad_id"].to_pylist(), strict=True)
        mine = [(request_id, ad_id) for request_id, ad_id in decided if self._unanswered.pop(request_id, None)]
        self.answered += len(mine)
        if not (shown := [(request_id, ad_id) for request_id, ad_id in mine if ad_id is not None]):
            return
        ad_ids, now = [ad_id for _, ad_id in shown], time.time()
        self.shown.update(ad_ids)
        for request_id, ad_id in shown if self._renders else ():
            self._report("renders", now, request_id, ad_id)
        for row, delay_s in zip(*self._audience.react(ad_ids), strict=True):
            heapq.heappush(self._clicks_due, (now + delay_s, *shown[row]))

    def _click(self) -> None:
        while self._clicks_due and self._clicks_due[0][0] <= time.time():
            at, request_id, ad_id = heapq.heappop(self._clicks_due)
            self._report("clicks", at, request_id, ad_id)
            self.clicked[ad_id] += 1

    def _report(self, role: Role, at: float, request_id: str, ad_id: str) -> None:
        event = {"request_id": request_id, "time": int(at * 1000), "ad_id": ad_id}
        self._publisher.send(role, self._codec.encode_record(role.removesuffix("s"), event))

    def _give_up(self) -> None:
        too_old = time.time() - self._timeout_s
        if next(iter(self._unanswered.values()), too_old) < too_old:
            waiting = {request_id: at for request_id, at in self._unanswered.items() if at >= too_old}
            self.abandoned += len(self._unanswered) - len(waiting)
            self._unanswered = waiting


class RealTraffic(StreamBanditError):
    def __init__(self, finding: str) -> None:
        super().__init__(
            f"{finding} Made-up traffic would spend its budgets and teach its model. "
            "Use a deployment of its own (see --prefix), or pass --allow-real-traffic."
        )


def _is_made_up(request_id: str) -> bool:
    return _MADE_UP.fullmatch(request_id) is not None


def count_made_up_requests(settings: Settings, partitions: int) -> int:
    """Return how many requests the deployment has ever had. Raises RealTraffic unless all are known to be made up.

    A run numbers its requests on from this count. So the highest number in the topic says how many made-up requests
    there have been, which accounts for those that retention has since removed.
    """
    topic, codec = settings.topic("requests"), Codec.from_settings(settings)
    answered = 0
    if settings.database:  # The database outlives a topic that was deleted and created again.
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
