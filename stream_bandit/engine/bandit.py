"""The engine's core, on batches. The Python API, the worker and backtests all drive this one class."""

from collections import Counter
from typing import Annotated

import numpy as np
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, NonNegativeInt

from stream_bandit import limits
from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.columns.ragged import Ragged
from stream_bandit.engine.batches import NO_AD, Choices, Clicks, Reason, Requests
from stream_bandit.engine.catalog import Catalog
from stream_bandit.engine.chooser import Chooser
from stream_bandit.engine.clock import AFTER_TIME, BEFORE_TIME, EventClock
from stream_bandit.engine.features import FeatureEncoder
from stream_bandit.engine.impressions import AWAITS_RENDER, BY_FLOOR
from stream_bandit.engine.join import Join
from stream_bandit.engine.rules.accounts import Accounts
from stream_bandit.engine.rules.days import Days, known_zone
from stream_bandit.engine.rules.gate import Gate
from stream_bandit.engine.schedule import FitSchedule
from stream_bandit.engine.unserved import Unserved
from stream_bandit.evidence import CLICKS, TRIES, Feedback, Ledger
from stream_bandit.policies import DEFAULT_POLICY, parse_policy

HOLD_MS = 60_000  # how long a click waits for its request
DEFAULT_WINDOW_S = 1800.0
DEFAULT_FLOOR = 0.01
# An impression's first marks: by whether renders are on, then by the decision's reason.
_MARKS = np.array(
    [[waits | BY_FLOOR * (reason is Reason.floor) for reason in Reason] for waits in (0, AWAITS_RENDER)], np.uint8
)


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    policy: str = DEFAULT_POLICY
    window_s: float = Field(DEFAULT_WINDOW_S, ge=0.001, le=limits.MAX_WINDOW_S)
    floor: float = Field(DEFAULT_FLOOR, ge=0, le=1)
    seed: NonNegativeInt | None = None
    timezone: Annotated[str, AfterValidator(known_zone)] = Field(
        default="UTC", description="The IANA time zone whose midnight starts a daily budget."
    )
    renders: bool = Field(default=False, description="Count and bill a decision only once its render arrives.")


class Bandit:
    def __init__(self, options: Options) -> None:
        window_ms = round(options.window_s * 1000)
        self.options = options
        self.policy = parse_policy(options.policy)
        self.rng = np.random.default_rng(options.seed)
        self.catalog = Catalog()
        self.ledger = Ledger()
        self.memory: Arrays = {}
        self.counts: Counter[str] = Counter()
        self.encoder = FeatureEncoder()
        self.clock = EventClock(window_ms)
        days = Days(options.timezone)
        accounts = Accounts(self.catalog, self.ledger, days)
        self.join = Join(window_ms, self.catalog, self.counts, self.ledger.books, self._learn, accounts)
        self.unserved = Unserved()
        self.gate = Gate(self.catalog, self.ledger, self.join, self.clock, days, self.counts)
        self.schedule = FitSchedule(window_ms)
        self.chooser = Chooser(self.policy, options.floor, self.catalog, self.ledger)
        self.follows_requests = True  # until the caller says how far clicks have been read

    def decide(self, requests: Requests) -> Choices:
        if len(requests) and not np.count_nonzero(requests.stale):
            choices, repeats = self._decide_live(requests)
        else:
            choices, repeats = self._no_choices(len(requests), Reason.stale), self._repeats(requests)
            if len(live := np.flatnonzero(~requests.stale)):
                choices.put(live, self._decide_live(requests.take(live))[0])
        self._count(requests, choices, repeats)
        return choices

    def replay(self, requests: Requests, choices: Choices) -> None:
        """Take in decisions that were made before, exactly as if they had just been made here."""
        self._count(requests, choices, self._repeats(requests) | (choices.reason == Reason.retry))
        self._count_traffic(requests.time[(choices.reason != Reason.retry) & (choices.reason != Reason.stale)])
        shown = np.flatnonzero((choices.ad != NO_AD) & (choices.reason <= Reason.floor.value))
        if len(shown):
            requests = requests.take(shown)
            self.tick(requests.time)
            self.open(requests, self.encoder.encode(requests), choices.take(shown))
            self.gate.treasury.recall()
            if self.catalog.ruled:
                self.gate.note_sightings(requests, slice(None), choices.ad[shown])

    def observe(self, clicks: Clicks, stamp: int | None = None) -> None:
        """With a `stamp`, the caller decides by `join.held.release` when unmatched clicks stop waiting."""
        rewarded = self.join.click(clicks, lambda: self._stamps(clicks.time, stamp))
        if self.follows_requests and len(rewarded):
            latest = int(np.sort(rewarded)[(len(rewarded) - 1) // 2])
            if latest <= self.clock.now + self.join.window.ms:
                self.join.clicks_through = max(self.join.clicks_through, latest)

    def observe_renders(self, renders: Clicks, stamp: int | None = None) -> None:
        """As `observe`. Unmatched renders wait in `join.held_renders`."""
        self.join.render(renders, lambda: self._stamps(renders.time, stamp))

    def _stamps(self, times: Array, stamp: int | None) -> Array:
        if stamp is not None:
            return np.full(len(times), stamp)
        if self.clock.now == BEFORE_TIME:
            return times.clip(max=np.sort(times)[(len(times) - 1) // 2] + self.join.window.ms)
        return times.clip(self.clock.now, self.clock.now + self.join.window.ms)

    def advance(self, clicks_through: int) -> None:
        """Every click up to this time has been observed."""
        if self.follows_requests:
            self.follows_requests, self.join.confirmed = False, AFTER_TIME
        self.join.clicks_through = clicks_through

    def tick(self, request_times: Array) -> None:
        before = self.clock.now
        self.clock.observe(request_times)
        if self.follows_requests:
            self.join.confirmed = self.clock.confirmed
            if self.clock.now > self.join.clicks_through or self.clock.now < before:
                self.join.clicks_through = self.clock.now

    def current_chooser(self) -> Chooser:
        """The chooser for the catalog as it is now. It may not have been fitted."""
        if self.chooser.catalog_version != self.catalog.version:
            self.chooser = Chooser(self.policy, self.options.floor, self.catalog, self.ledger)
            self.schedule.catalog_changed()
        return self.chooser

    def prepare(self, requests: int) -> Chooser:
        """The chooser for the next so many requests, fitted again if enough has changed."""
        if self.needs_fit(requests):
            self.fit(requests)
        self.schedule.count_requests(requests)
        return self.chooser

    def needs_fit(self, requests: int) -> bool:
        return not self.current_chooser().model or self.schedule.is_due(requests, self.join.clicks_through)

    def fit(self, requests: int) -> None:
        """For at least the next so many requests."""
        chooser = self.current_chooser()
        self.settle()
        horizon = self.schedule.begin(requests, chooser.evidence.ads, self.join.clicks_through)
        chooser.fit(self.memory, horizon, self.rng, self.join.delays.exposure_scale(chooser.evidence))

    def settle(self) -> None:
        self.join.settle()
        self.unserved.expire(self.join.horizon + self.join.window.ms)
        self.ledger.prune()
        self.gate.forget_past()

    def open(self, requests: Requests, features: Ragged, choices: Choices) -> None:
        """Count these ads as shown, and wait for their clicks."""
        impressions = {
            "key": requests.key,
            "time": requests.time,
            "ad": choices.ad,
            "propensity": choices.propensity,
            "shard": requests.shard,
            "marks": _MARKS[int(self.options.renders)].take(choices.reason),
            "feature_count": features.lengths.astype(np.uint8),
            "features": features.values,
            "terms": choices.terms if len(choices.terms) else np.zeros(len(choices.ad), np.uint32),
        }
        self.join.open(impressions)

    def _repeats(self, requests: Requests) -> Array:
        """Which requests repeat an open impression's, or an earlier one of the batch."""
        earlier, original, _ = self.join.impressions.find_retried(requests.key, requests.time, requests.shard)
        repeats: Array = (earlier >= 0) | (original != np.arange(len(requests)))
        return repeats

    def _decide_live(self, requests: Requests) -> tuple[Choices, Array | None]:
        """The choices and, if there are any, the `_repeats`."""
        impressions = self.join.impressions
        impressions.check_room(len(requests))
        self.tick(requests.time)
        earlier, original, retries = impressions.find_retried(requests.key, requests.time, requests.shard)
        if not retries:
            return self._decide_new(requests), None

        choices, repeated = self._no_choices(len(requests), Reason.retry), original != np.arange(len(requests))
        known = np.flatnonzero(earlier >= 0)
        choices.ad[known] = impressions["ad"][earlier[known]]
        choices.propensity[known] = impressions["propensity"][earlier[known]]
        if len(choices.terms):
            choices.terms[known] = impressions["terms"][earlier[known]]
        if len(new := np.flatnonzero((earlier < 0) & ~repeated)):
            choices.put(new, self._decide_new(requests.take(new)))
        again = np.flatnonzero((earlier < 0) & repeated)
        choices.put(again, choices.take(original[again]))
        choices.reason[again[choices.ad[again] != NO_AD]] = Reason.retry.value
        return choices, repeated | (earlier >= 0)

    def _decide_new(self, requests: Requests) -> Choices:
        if self.catalog.ruled and len(hours := self.gate.days.split(requests.time)) > 1:
            choices = self._no_choices(len(requests), Reason.no_eligible_ad)
            for _, rows in hours:
                choices.put(rows, self._decide_new(requests.take(rows)))
            return choices
        chooser = self.prepare(len(requests))
        features = self.encoder.encode(requests)
        self._count_traffic(requests.time)
        if chooser.rules:
            choices = self.gate.choose(chooser, chooser.rules, requests, features, hours[0][0], self.rng)
        else:
            choices = chooser.choose(chooser.eligibility(requests), features, self.rng)
        [shown] = (choices.ad != NO_AD).nonzero()
        if len(shown) == len(requests):
            self.open(requests, features, choices)
        elif len(shown):
            self.open(requests.take(shown), features.take(shown), choices.take(shown))
        return choices

    def _no_choices(self, rows: int, reason: Reason) -> Choices:
        return Choices.none(rows, reason, with_rules=bool(self.catalog.ruled))

    def _count_traffic(self, times: Array) -> None:
        if len(times):
            self.gate.treasury.traffic.count(times)

    def _count(self, requests: Requests, choices: Choices, repeats: Array | None) -> None:
        """A request counts once, by its first answer, whatever its retries get."""
        if len(self.unserved):
            retried = self.unserved.retried_by(requests)
            repeats = retried if repeats is None else repeats | retried
        first = choices.reason if repeats is None else choices.reason[~repeats]
        reasons = np.bincount(first, minlength=len(Reason)).tolist()
        self.counts["requests"] += len(first)
        self.counts["retries"] += len(choices.reason) - len(first)
        self.counts["no_eligible_ad"] += reasons[Reason.no_eligible_ad]
        self.counts["stale"] += reasons[Reason.stale]
        if reasons[Reason.no_eligible_ad] or reasons[Reason.stale]:
            rows = choices.ad == NO_AD if repeats is None else (choices.ad == NO_AD) & ~repeats
            unserved = {"key": requests.key[rows], "time": requests.time[rows], "shard": requests.shard[rows]}
            self.unserved.add(unserved)
            self.join.journal.left_unserved(unserved)

    def _learn(self, feedback: Feedback) -> None:
        feedback.add_to(self.ledger)
        self.policy.learn(feedback, self.ledger, self.memory)
        if feedback.column == CLICKS:
            self.schedule.count_clicks(len(feedback.amount))
        elif feedback.column == TRIES:
            self.schedule.count_tries(len(feedback.amount))
