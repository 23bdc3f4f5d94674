"""The engine's core. `Engine`, the worker and backtests all drive this one class, through its methods alone.

requests --> select --> DecisionRows --> join --> Outcomes --> billing, learning, the tracker watch
               ^                          ^
        rules, policy              renders, clicks
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Annotated, Any, Self

import numpy as np
import pyarrow as pa
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, NonNegativeInt

from stream_bandit import limits
from stream_bandit.columns.bundle import nest, section
from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.columns.key_index import group_equal
from stream_bandit.columns.ragged import Ragged
from stream_bandit.engine import storage
from stream_bandit.engine.batches import NO_AD, DecisionRows, Events, Reason, Requests
from stream_bandit.engine.catalog.ad import Ad
from stream_bandit.engine.catalog.catalog import Catalog
from stream_bandit.engine.event_time import PENDING_MS, EventTime, Watermarks
from stream_bandit.engine.features import FeatureEncoder
from stream_bandit.engine.join.click_filter import DEFAULT_FACTOR, checked_factor
from stream_bandit.engine.join.events import CLICK, EventKind, OutcomeSink
from stream_bandit.engine.join.impressions import AWAITS_RENDER, BY_FLOOR, RENDERED, rate_codes
from stream_bandit.engine.join.join import IsFirstDelivery, Join
from stream_bandit.engine.join.retries import RequestCounter
from stream_bandit.engine.metrics import Counts, Metrics
from stream_bandit.engine.outcomes.billing import Billing
from stream_bandit.engine.outcomes.learning import Learner
from stream_bandit.engine.outcomes.overdelivery import BudgetCap, Settlement
from stream_bandit.engine.outcomes.predictor import Prediction, Predictor
from stream_bandit.engine.outcomes.tracker import TrackerWatch
from stream_bandit.engine.periods import Calendar, forget_past_periods, known_zone
from stream_bandit.engine.retention import Retention
from stream_bandit.engine.rules.budget_controller import BudgetController, LeaseStatus
from stream_bandit.engine.rules.frequency_log import FrequencyLog
from stream_bandit.engine.rules.lease import LeaseClaim
from stream_bandit.engine.rules.rulebook import Rulebook
from stream_bandit.engine.rules.traffic import Traffic
from stream_bandit.engine.select.explain import explain_choices
from stream_bandit.engine.select.limit_enforcer import LimitEnforcer
from stream_bandit.engine.select.probabilities import ChoiceSet
from stream_bandit.engine.select.schedule import FitSchedule
from stream_bandit.engine.select.selector import Selector
from stream_bandit.engine.state import PerShard, State, Stateful, Table
from stream_bandit.errors import InvalidInput
from stream_bandit.evidence import Impressions, Ledger
from stream_bandit.evidence.ledger import FREED_TOTALS, ROLLBACKS
from stream_bandit.policies import DEFAULT_POLICY, Policy, describes, is_built_in, parse_policy, policy_text

DEFAULT_WINDOW_S = 1800.0
DEFAULT_FLOOR = 0.01


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    policy: str = DEFAULT_POLICY
    window_s: float = Field(DEFAULT_WINDOW_S, ge=0.001, le=limits.MAX_WINDOW_S)
    floor: float = Field(DEFAULT_FLOOR, ge=0, le=1)
    seed: NonNegativeInt | None = None
    timezone: Annotated[str, AfterValidator(known_zone)] = Field(
        default="UTC", description="The IANA time zone of daily budgets and schedules."
    )
    renders: bool = Field(default=False, description="Count and bill a decision only once its render arrives.")
    invalid_click_factor: Annotated[float, AfterValidator(checked_factor)] = Field(
        default=DEFAULT_FACTOR, description="A user's clicks are invalid past this many times the usual odds. 0 is off."
    )


@dataclass(frozen=True)
class Changes:
    """All that has changed in an engine since its last checkpoint."""

    evidence: Arrays  # What to add to the deployment's ledger.
    ad_ids: dict[int, str]  # By key, for the ads in `evidence`.
    counts: dict[str, int]
    worker_state: bytes
    segments: Callable[[], list[storage.Segment]]  # This is slow, and any thread may call it.
    horizon: int  # Segments that are needed only until before this time can be deleted.
    # A further change to the ledger, which frees long-removed ads. It comes back through `add_evidence` once stored.
    freed: Arrays
    settlement: Settlement | None  # The charges that must be checked against other workers' as they are stored.
    lease_claim: LeaseClaim | None
    is_empty: bool  # Whether nothing is lost if these changes are not stored.


class Core:
    """Chooses ads and learns from their outcomes, in batches. Times are epoch milliseconds."""

    def __init__(
        self,
        options: Options,
        is_first_delivery: IsFirstDelivery | None = None,
        sinks: Sequence[OutcomeSink] = (),
        watches_tracker: bool = True,
        policy: Policy | None = None,
    ) -> None:
        """A worker passes `is_first_delivery`, since Kafka may give it an event again.

        Its engine is one of several: it keeps its changes for checkpoints, and spends only what it has leased.
        `sinks` are told of every outcome, after the engine's own. Without `watches_tracker`, learning never pauses.
        `options` can name only a built-in policy, since they may come from stored state. `policy` takes its place.
        """
        if policy is not None and not describes(options.policy, policy):
            options = options.model_copy(update={"policy": policy_text(policy)})
        policy = parse_policy(options.policy) if policy is None else policy
        self._options, self._is_worker, self._is_new = options, is_first_delivery is not None, True
        window_ms, calendar, totals = round(options.window_s * 1000), Calendar(options.timezone), Counts()
        self._calendar, self._counts = calendar, (counts := totals.values)
        self._time = time = EventTime(window_ms, follows_requests=not self._is_worker)
        self._catalog = catalog = Catalog(calendar)
        self._ledger = ledger = Ledger()
        self._encoder, self._schedule = FeatureEncoder(), FitSchedule(window_ms)

        self._join = join = Join(
            time, catalog, ledger, options.invalid_click_factor, counts, is_first_delivery, self._is_worker
        )
        self._requests = RequestCounter(counts, time, self._is_worker)
        self._predictor = predictor = Predictor(catalog, ledger, join.delays, time)
        self._learner = learner = Learner(policy, join, catalog, ledger, predictor, self._schedule.count_feedback)
        self._tracker = TrackerWatch(time, join, ledger)
        self._cap = BudgetCap(catalog, ledger, self._is_worker)
        join.add_sinks(Billing(catalog, ledger, self._cap, counts, calendar), learner)
        # With no floor, a pause could last for ever on one dead ad. Only a worker has an alarm to say so.
        if watches_tracker and (options.floor or self._is_worker):
            join.add_sinks(self._tracker)  # It comes after the learner, since it may restate an outage's last clicks.
        join.add_sinks(*sinks)
        awaited = AWAITS_RENDER if options.renders else RENDERED
        self._first_flags = np.array([awaited | BY_FLOOR * (reason is Reason.floor) for reason in Reason], np.uint8)

        self._selector = selector = Selector(catalog, ledger, learner, self._schedule, options.floor, options.seed)
        self._traffic, self._frequency_log = Traffic(ledger, calendar), FrequencyLog(catalog, self._is_worker)
        self._budgets = budgets = BudgetController(
            self._rules,
            catalog,
            ledger,
            self._traffic,
            predictor,
            time,
            join,
            calendar,
            counts,
            needs_lease=self._is_worker,
        )
        self._limits = LimitEnforcer(selector, catalog, budgets, self._frequency_log, predictor, time, counts)
        self._retention = Retention(time, catalog, ledger, join.impressions, self._frequency_log)
        self._metrics = Metrics(time, catalog, ledger, join, learner, self._schedule, counts, budgets.goals_at_risk)

        # Every part that holds state, in the order of saving and loading. The names are part of the stored format.
        self._parts: dict[str, Stateful] = {
            "catalog": catalog,
            "ledger": ledger,
            "counts": totals,
            "time": time,
            "encoder": self._encoder,
            "selector": selector,
            "schedule": self._schedule,
            "learner": learner,
            "predictor": predictor,
            "delays": join.delays,
            "budget_cap": self._cap,
            "click_filter": join.click_filter,
            "join": join,
            **{f"pending_{kind.name}s": pending for kind, pending in join.pending.items()},
            "requests": self._requests,
            "tracker": self._tracker,
            "frequency_log": self._frequency_log,
            "pacing": budgets.pacing,
            "goals": budgets.goals,
            "surprise": budgets.surprise,
            "budgets": budgets,
            "retention": self._retention,
        }

    def update_catalog(self, changes: Mapping[str, Ad | None]) -> None:
        """Add or replace ads by id. None removes the ad."""
        if len(self._join.impressions):  # Their clicks may still be charged to a budget that is about to go.
            self._cap.follow_catalog()
        self._catalog.remove([ad_id for ad_id, ad in changes.items() if ad is None])
        self._catalog.upsert([ad for ad in changes.values() if ad is not None])

    def decide(self, requests: Requests) -> DecisionRows:
        """Answer each request, count it, and wait for its events. The result holds until the next call."""
        if not self._is_worker and (days := self._retention.days_passed()):
            self._settle()
            self.add_evidence([self._retention.ledger_change(days)])
            self._retention.compact_catalog()
        if len(requests) and not np.count_nonzero(requests.stale):
            decisions, is_retry = self._decide_or_repeat(requests)
        else:
            decisions, is_retry = self._selector.no_ads(len(requests), Reason.stale), self._find_retries(requests)
            if len(live := np.flatnonzero(~requests.stale)):
                decisions.put(live, self._decide_or_repeat(requests.take(live))[0])
        self._requests.count(requests, decisions, is_retry)
        if not self._is_worker:  # A worker has a clock of its own, and ends the wait of events through `advance`.
            for pending in self._join.pending.values():
                if pending.size and not requests.stale.all():
                    pending.cap_stamps(self._time.now + self._time.window_ms)
                    pending.release(self._time.now - PENDING_MS)
        return decisions

    def probabilities(self, requests: Requests, held_back: pa.Array | None = None) -> ChoiceSet:
        """Return what `decide` would draw from, without drawing or counting.

        Limits and caps are not applied again. `held_back`, the field of logged decisions, says what they excluded.
        """
        self._observe_time(requests.time)
        features, rules, logged = self._prepare(requests), self._rules(), None
        if rules and held_back is not None and len(rules.held_back_text.holdable):
            logged = rules.logged(held_back)
        return self._selector.choice_set(requests, features, logged)

    def explain(self, request: Requests) -> list[dict[str, Any]]:
        """Return each ad's standing for one request. This may fit the policy, so use an engine that is not serving."""
        features, held_back, reasons, capped = self._prepare(request), None, {}, {}
        if rules := self._rules():
            self._budgets.reset_headroom()
            headroom = self._limits.headroom(request, self._calendar.hour_at(int(request.time[0])))
            held_back = self._limits.held_back(rules, headroom, request)
            capped = rules.caps.scopes_reached(held_back.by_request.values)
            reasons = dict.fromkeys(capped, "frequency_cap") | headroom.reasons()
        choices = self._selector.choice_set(request, features, held_back)
        self._settle()
        [rates] = self._predictor.predict(features, self._learner.memory, list(self._catalog.ads)).rate
        return explain_choices(self._catalog, request, choices, reasons, capped, rules.tiers if rules else None, rates)

    def predict(self, requests: Requests, ad_ids: Sequence[str]) -> Prediction:
        """Return these ads' click rates for each request. As with `explain`, use an engine that is not serving."""
        self._settle()
        return self._predictor.predict(self._encoder.encode(requests), self._learner.memory, ad_ids)

    def replay(self, requests: Requests, decisions: DecisionRows) -> None:
        """Take in decisions that were made before, exactly as if they had just been made here."""
        self._requests.count(requests, decisions, self._find_retries(requests) | (decisions.reason == Reason.retry))
        self._count_traffic(requests.time[(decisions.reason != Reason.retry) & (decisions.reason != Reason.stale)])
        drawn = decisions.take((decisions.ad != NO_AD) & (decisions.reason <= Reason.floor.value))
        if len(times := requests.time[drawn.request]):
            self._observe_time(times)
            self._time.observe_replayed(times)
            self._open(requests, self._encoder.encode(requests), drawn := self._in_own_numbers(drawn))
            self._budgets.reset_headroom()
            if rules := self._rules():
                self._frequency_log.record(rules.caps, requests, drawn)

    def show(self, requests: Requests, features: Ragged, decisions: DecisionRows) -> None:
        """Learn from ads that the caller chose after `probabilities`, which also gave it these features."""
        self._open(requests, features, self._in_own_numbers(decisions))

    def learn_totals(
        self, requests: Requests, features: Ragged, decisions: DecisionRows, tries: Array, clicks: Array
    ) -> None:
        """Do as `show` does for rows that each stand for so many tries and clicks, all long settled."""
        ad_keys, rows = self._catalog.index.keys[self._in_own_numbers(decisions).ad], decisions.request
        impressions = Impressions(requests.key[rows], ad_keys, decisions.propensity, features.take(rows))
        self._learner.learn_totals(impressions, tries, clicks)

    def observe(self, kind: EventKind, events: Events, arrived: Array | int | None = None) -> None:
        """Apply clicks or renders. One whose request is unknown waits, stamped with when it `arrived`."""
        if kind.has_totals and not self._is_worker:  # Every worker reads every event, so one of them counts these.
            self._counts[f"{kind.name}s_read"] += len(events)
        accepted_times = self._join.observe(kind, events, arrived)
        if kind is CLICK:
            self._time.observe_clicks(accepted_times)

    def advance(self, watermarks: Watermarks) -> None:
        """Say how far events are known. Impressions age, and are forgotten, only by this."""
        self._time.advance(watermarks)
        self._tracker.check()
        arrivals = watermarks.arrivals
        for pending in self._join.pending.values():
            pending.release(watermarks.events - self._time.window_ms - PENDING_MS if arrivals is None else arrivals)

    def needs_fit(self, requests: int = 1) -> bool:
        """Whether the next so many requests would have to wait for `fit`."""
        return self._selector.needs_fit(requests, self._time.watermark)

    def fit(self, requests: int = 1) -> None:
        """Learn all that is due, forget old impressions, and fit the policy. `decide` calls this when it must."""
        self._settle()
        self._selector.fit(requests, self._time.watermark, self._join.delays)
        self._predictor.evidence_has_moved(self._learner.memory)

    def add_evidence(self, changes: Iterable[Arrays], complete: bool = False) -> None:
        """Add what was observed elsewhere. `complete` changes sum to all that any worker has stored, this one too."""
        if complete:
            self._ledger.forget_shared()
        for change in filter(None, changes):
            self._ledger.merge(change, shared=self._is_worker)
            if len(change.get(f"{FREED_TOTALS}/keys", ())):
                self._ledger.drop_freed()
            if complete or f"{ROLLBACKS}/keys" in change:
                self._join.gaps.rollbacks = self._ledger.rollbacks()
            self._schedule.evidence_changed()
        if len(self._join.gaps.rollbacks):
            self._join.delays.forget(self._join.gaps.rollbacks)

    def copy_encoding(self, source: Self) -> None:
        """Turn requests into features as another engine does, so that the evidence of each suits the other."""
        self._encoder.load({name: array.copy() for name, array in source._encoder.save(changes_only=False).items()})

    def checkpoint(self, shards: Collection[int] = (0,), share: float = 1, lease_times: Iterable[int] = ()) -> Changes:
        """Hand over everything unsaved. Unless the result is empty, it must be stored, or this engine discarded.

        The worker owns `shards`, which are this `share` of all. It claims a lease for the days of `lease_times`.
        The owner of shard 0 frees long-removed ads for all workers.
        """
        self._settle()
        state, catalog = self._save(changes_only=True), self._catalog
        evidence, counts = section(state, "ledger"), section(state, "counts")
        tables = {path: value for path, value in state.items() if isinstance(value, Table)}
        rest = {path: value for path, value in state.items() if path not in tables and not self._is_summed(path)}
        touched = np.union1d(evidence["ads/keys"], evidence["books/keys"])
        ad_ids = dict(zip(touched.tolist(), catalog.ids[catalog.index.find(touched)].tolist(), strict=True))
        segments = cache(partial(storage.to_segments, tables, catalog.numbering(), set(shards), self._time.now))
        is_empty = not (counts or any(tables.values()) or any(len(array) for array in evidence.values()))
        freed: Arrays = {}
        if self._is_worker and (days := self._retention.days_passed()):
            freed = self._retention.ledger_change(days) if 0 in shards else {}
            self._retention.compact_catalog()
            rest |= nest(retention=self._retention.save(changes_only=True))
        claim, horizon = self._budgets.claim_lease(share, lease_times), self._time.horizon
        worker_state = storage.to_bytes(rest)
        settlement, is_empty = self._cap.take_settlement(), is_empty and not freed
        return Changes(evidence, ad_ids, counts, worker_state, segments, horizon, freed, settlement, claim, is_empty)

    def snapshot(self) -> bytes:
        """Return all state. An engine made from it goes on exactly as this one would have."""
        state, numbering = self._save(changes_only=False), self._catalog.numbering()
        tables = {path: value for path, value in state.items() if isinstance(value, Table)}
        return storage.to_bytes(state | {path: Table(map(numbering.to_keys, rows)) for path, rows in tables.items()})

    @classmethod
    def from_state(cls, state: State, policy: Policy | None = None) -> Self:
        """Return a lone engine with this state, and with the options that it was saved under.

        A user's own policy must be passed in. If `policy` is not the saved one, it starts from the shared evidence.
        """
        options = Options(**state["options"])
        if policy is None and not is_built_in(options.policy):
            raise InvalidInput(
                f"This state was saved under the policy {options.policy!r}, which is not built in. Stored state "
                "never loads code, so name the policy yourself, as in Engine.restore(data, policy=...)."
            )
        if policy is not None and not describes(options.policy, policy):
            state = {path: value for path, value in state.items() if not path.startswith("selector/model/")}
        core = cls(options, policy=policy)
        for _ in core.restore(state):
            pass
        return core

    def restore(self, state: State) -> Iterator[None]:
        """Take in a snapshot, or the checkpoint of some shards. An engine in use keeps its own per-worker state.

        This empties the state's tables. It yields after each batch of rows, so that a worker can stay responsive.
        """
        for name, part in self._parts.items():
            if not (saved := section(state, name)) or (part.scope == "per_worker" and not self._is_new):
                continue
            tables = {path: saved.pop(path) for path, value in list(saved.items()) if isinstance(value, Table)}
            if not any(tables.values()):
                part.load(saved)
            for path, table in tables.items():
                while table:
                    part.load({**saved, path: self._catalog.from_keys(table.pop(0))})
                    yield
        self._is_new = False

    def drop_shards(self, kept: Collection[int]) -> None:
        """Forget the rows of all shards but these."""
        self._learner.flush()
        for part in self._parts.values():
            if isinstance(part, PerShard):
                part.keep_shards(kept)

    def lease_status(self, request_time: int | None = None) -> LeaseStatus:
        return self._budgets.lease_status(request_time)

    def extend_lease(self, claim: LeaseClaim, grant: Arrays) -> None:
        """Take up what the database granted for the last checkpoint's claim."""
        self._budgets.extend_lease(claim, grant)

    def revoke_lease(self) -> None:
        """Stop serving limited ads until a later checkpoint is granted a lease."""
        self._budgets.revoke_lease()

    def options(self) -> Options:
        return self._options

    def policy(self) -> Policy:
        return self._learner.policy

    def metrics(self) -> Metrics:
        return self._metrics

    def _rules(self) -> Rulebook | None:
        return self._selector.active_ads().rules if self._catalog.with_rules else None

    def _decide_or_repeat(self, requests: Requests) -> tuple[DecisionRows, Array | None]:
        """Give retries their first answer, and decide the rest. Also returns which are retries, if any is."""
        impressions = self._join.impressions
        impressions.check_room(len(requests))
        self._observe_time(requests.time)
        open_row, original, retries = impressions.find_retried(requests.key, requests.time, requests.shard)
        if not retries:
            return self._decide_new(requests), None

        decisions, is_repeat = self._selector.no_ads(len(requests), Reason.retry), original != np.arange(len(requests))
        known = np.flatnonzero(open_row >= 0)
        for name in ("ad", "propensity", "price"):
            if len(column := getattr(decisions, name)):
                column[known] = impressions[name][open_row[known]]
        if len(new := np.flatnonzero((open_row < 0) & ~is_repeat)):
            decisions.put(new, self._decide_new(requests.take(new)))
        again = np.flatnonzero((open_row < 0) & is_repeat)
        decisions.put(again, decisions.take(original[again]))
        decisions.reason[again[decisions.ad[again] != NO_AD]] = Reason.retry.value
        return decisions, is_repeat | (open_row >= 0)

    def _decide_new(self, requests: Requests) -> DecisionRows:
        """Prepare, draw within the rules, and open the impressions. Pacing works on one hour at a time."""
        if self._catalog.with_rules and len(hours := self._calendar.split_by_hour(requests.time)) > 1:
            decisions = self._selector.no_ads(len(requests), Reason.no_eligible_ad)
            for _, rows in hours:
                decisions.put(rows, self._decide_new(requests.take(rows)))
            return decisions
        features = self._prepare(requests)
        self._count_traffic(requests.time)
        if rules := self._rules():
            decisions = self._limits.draw(rules, requests, features, hours[0][0])
        else:
            decisions = self._selector.draw(requests, features)
        if len(filled := (decisions.ad != NO_AD).nonzero()[0]):
            self._open(requests, features, decisions if len(filled) == len(decisions.ad) else decisions.take(filled))
        return decisions

    def _observe_time(self, request_times: Array) -> None:
        time, self._is_new = self._time, False
        time.observe_requests(request_times)
        if time.follows_requests:
            self._tracker.check()

    def _prepare(self, requests: Requests) -> Ragged:
        """Fit the policy if enough has changed, and return the requests' features."""
        if self._selector.needs_fit(count := len(requests.key), self._time.watermark):
            self.fit(count)
        self._schedule.count_requests(count)
        return self._encoder.encode(requests)

    def _open(self, requests: Requests, features: Ragged, decisions: DecisionRows) -> None:
        """Hand these decisions, which all have an ad, to the join."""
        key, time, shard, user = requests.key, requests.time, requests.shard, requests.user
        if len(rows := decisions.request) != len(key):
            key, time, shard, user, features = key[rows], time[rows], shard[rows], user[rows], features.take(rows)
        price = decisions.price if len(decisions.price) else np.zeros(len(rows), np.uint32)
        rate = np.zeros(len(rows), np.uint8)
        # The rate is kept even with no budget, since one may be set before the click comes.
        if len(decisions.price) and np.count_nonzero(self._catalog.prices.per_click[price]):
            rate = rate_codes(self._predictor.cautious_rates(decisions.ad, features))
        impressions = {
            "key": key,
            "time": time,
            "shard": shard,
            "slot": decisions.slot,
            "ad": decisions.ad,
            "price": price,
            "rate": rate,
            "viewer": self._join.click_filter.number(user, decisions.ad, time),
            "propensity": decisions.propensity,
            "flags": self._first_flags.take(decisions.reason),
            "feature_count": features.lengths.astype(np.uint8),
            "features": features.values,
        }
        self._join.open(impressions)

    def _find_retries(self, requests: Requests) -> Array:
        """Return which requests repeat an open impression's, or an earlier one of the batch."""
        open_row, original, _ = self._join.impressions.find_retried(requests.key, requests.time, requests.shard)
        is_retry: Array = (open_row >= 0) | (original != np.arange(len(requests)))
        return is_retry

    def _in_own_numbers(self, decisions: DecisionRows) -> DecisionRows:
        """Return logged decisions with their ads and prices numbered as this engine's catalog numbers them."""
        catalog, (places, first) = self._catalog, group_equal(decisions.ad.astype(np.uint64))
        ad = catalog.indexes_of(decisions.ad_ids[decisions.ad[first]].tolist()).astype(np.int32)[places]
        price = decisions.price
        if len(price):
            offers, places = decisions.distinct_offers()
            price = catalog.prices.numbers_of(offers)[places]
        return decisions._replace(ad=ad, ad_ids=catalog.ids, offers=catalog.prices, price=price)

    def _count_traffic(self, times: Array) -> None:
        if len(times):
            self._traffic.count(times)

    def _settle(self) -> None:
        """Bring the ledger up to the watermark, and forget what is no longer needed."""
        self._learner.flush()
        self._join.age()
        self._join.expire()
        self._requests.expire()
        self._frequency_log.expire_unsaved(self._time.horizon)
        self._ledger.prune()
        forget_past_periods(self._ledger, self._time.certain, self._time.horizon)

    def _save(self, changes_only: bool) -> State:
        parts = {name: part for name, part in self._parts.items() if not changes_only or part.scope != "snapshot_only"}
        saved = {name: part.save(changes_only) for name, part in parts.items()}
        return {"options": self._options.model_dump(), **nest(**saved)}

    def _is_summed(self, path: str) -> bool:
        part = self._parts.get(path.partition("/")[0])
        return part is not None and part.scope == "summed"
