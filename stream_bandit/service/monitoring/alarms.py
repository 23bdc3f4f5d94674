"""Conditions that need a person. Each is logged once when it starts, and once when it ends.

`Alarms` judges snapshots of the metrics. `Outages` follows the failures that the worker's parts report themselves.
"""

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stream_bandit.logs import log
from stream_bandit.service.monitoring.snapshot import REASONS, SHOWN, MetricsSnapshot
from stream_bandit.settings import Settings

# Whether to raise an alarm (True), clear it (False) or leave it as it is (None), and the details to log.
Verdict = tuple[bool | None, dict[str, Any]]

# For each alarm, the likely cause and the fix.
ADVICE = {
    "clicks_stopped": (
        "Ads are being shown, but the clicks they should earn are not arriving, or match nothing. Learning is paused.",
        "Check that the click tracker is up and writes to the clicks topic. Learning resumes with the clicks.",
    ),
    "clicks_unmatched": (
        "Most clicks match no decision. The tracker probably sends the wrong id.",
        "A click must carry its request's request_id, and the decided ad_id or none. Compare one with its decision.",
    ),
    "clicks_late": (
        "Many clicks come after the window has closed, and earn nothing.",
        "Raise --window-s, or check that a click's time is when it happened, by a correct clock.",
    ),
    "invalid_clicks_surging": (
        "Many clicks come from users who click far more than people do. They are neither billed nor learned from.",
        "Find the user_id with the most clicks, and block it at the ad server. If it stands for many people, such as "
        "all who are not signed in, send no user_id for them.",
    ),
    "goal_at_risk": (
        "An impression goal takes every request that it can, and will still be missed at this rate.",
        "Widen its targeting, schedule or frequency cap, raise its priority or its budget, or move its end.",
    ),
    "renders_stopped": (
        "Ads are being decided, but no render matches one. Only those that are clicked are counted and billed, so "
        "every learned rate is rising toward 100%.",
        "Check that the page reports renders with the request's request_id, and the summary's lag. Unless the missing "
        "ones can still be delivered, then run `stream-bandit rollback` to before they stopped.",
    ),
    "falling_behind": (
        "Requests wait too long: the workers are overloaded or blocked by Kafka, or the ad server's clock is slow.",
        "Add workers, up to the number of request partitions. Check the librdkafka events, and the clocks.",
    ),
    "checkpoints_failing": (
        "The database is not taking checkpoints, or Kafka the decisions before them. A restart has more to replay.",
        "Look for database_unavailable or kafka_unavailable in this log. The worker retries by itself.",
    ),
    "dead_letters_rising": (
        "Many messages cannot be used. A producer has probably changed its format.",
        "Run `stream-bandit dead-letters list` to see the causes.",
    ),
    "nothing_eligible": (
        "Almost no request gets an ad: the catalog is empty, or its ads are paused or ruled out.",
        "Check `stream-bandit ads list`, the budgets in `stream-bandit status`, and the requests' candidates.",
    ),
    **{
        f"{role}_unreadable": (
            f"Many {role} cannot be read, so they are not counted, billed or learned from.",
            f"Run `stream-bandit dead-letters list` for the cause, fix it, and resend the {role} within the window.",
        )
        for role in ("clicks", "renders")
    },
    "replies_misaddressed": (
        "Requests name a reply_partition that does not exist, so their ad server gets no answer.",
        "Start the workers with --replies, and give the replies topic a partition for each ad server.",
    ),
    "requests_stale": (
        "Many requests are past their deadline when a worker reaches them, and get no ad.",
        "Add workers if the summary shows lag. Else check the ad server's clock, --deadline-s and expires_at.",
    ),
    "caps_full": (
        "The worker's memory for frequency caps is full, so capped ads are not shown to known users.",
        "Add workers, or shorten the ads' frequency windows.",
    ),
    "shards_unserved": (
        "Requests are waiting in partitions that no worker serves.",
        "Check the log of the shards' last owner, which `stream-bandit status` names, and the consumer group.",
    ),
    **{
        f"{role}_stalled": (
            f"Messages have been unread in the {role} topic for a minute, so {effect}.",
            "If the offsets stand still, look for an open transaction (kafka-transactions.sh find-hanging), or for "
            "read_failed or registry_unavailable in this log. If they move, the worker is overloaded.",
        )
        for role, effect in {
            "requests": "they get no answer",
            "clicks": "they are not counted, billed or learned from",
            "renders": "their impressions are not counted or billed",
            "catalog": "changes to ads do not take effect",
        }.items()
    },
    "settings_differ": (
        "Workers run with different settings, so a request's result depends on which of them serves it.",
        "Restart them with the same settings. `stream-bandit status` shows which worker has which.",
    ),
    "loop_stuck": (
        "The worker's loop has stopped turning, so it serves nothing.",
        "Check the machine's CPU and memory. Restart the worker if it does not clear: nothing is lost.",
    ),
    "kafka_unavailable": (
        "Kafka is not answering, so requests wait.",
        "Check the brokers, and the librdkafka events in this log. The worker retries by itself.",
    ),
    "database_unavailable": (
        "The database is not answering. Ads are served, but nothing is stored and no shard can change hands.",
        "Check the database. The worker retries by itself.",
    ),
    "registry_unavailable": (
        "The schema registry is not answering, or refuses the credentials. Messages that need it wait.",
        "Check the registry, --registry and --registry-config. The worker retries by itself.",
    ),
    "partitions_unavailable": (
        "The requests topic has more partitions than the decisions topic, and the extra ones are not served.",
        "Add partitions to the decisions topic.",
    ),
    "database_rewound": (
        "The database has lost checkpoints that it had accepted, as after a failover or a restored backup.",
        "The workers rebuild what was lost from Kafka by themselves. Check why the database went back.",
    ),
    "model_change_lost": (
        "A rollback or a warm start was among the commits that the database lost.",
        "Run it again. The detail says which it was.",
    ),
    "policy_failing": (
        "Your own policy raises errors or returns what is not a probability, so those requests get even rotation.",
        "The policy_failed events in this log have the traceback. Fix the policy, and test it with check_policy.",
    ),
    "recovery_slow": (
        "The worker is still recovering its shards, and their requests wait.",
        "Let it finish: a restart begins the recovery again. Recoveries are short while checkpoints succeed.",
    ),
    "rebuilding_state": (
        "The worker's state may differ from the decisions topic, so it is being rebuilt from the last checkpoint.",
        "Nothing, if it clears. If it keeps coming back, fix the cause that the rebuilding event names.",
    ),
    "decisions_refused": (
        "Kafka refuses to store decisions, so requests are not answered.",
        "Check the decisions topic's ACLs, in-sync replicas and max.message.bytes. `stream-bandit init` checks it too.",
    ),
    "replies_refused": (
        "Kafka refuses replies, so ad servers that wait for them get no answer. The decisions are still counted.",
        "Check the replies topic's ACLs and settings.",
    ),
    "dead_letters_refused": (
        "Kafka refuses dead letters, so unusable messages are counted and logged, but not kept.",
        "Check the dead-letters topic's ACLs and settings.",
    ),
    "forwards_refused": (
        "Kafka refuses the requests that workers forward to the partition of their right key.",
        "Give the workers Write on the requests topic. Until then, requests on the wrong partition are answered there, "
        "so caps may be passed and a retry may count twice.",
    ),
}
_UNMATCHED = ("orphan", "all_mismatched")  # Only the owner of shard 0 has these deployment-wide counts.
_EVENTS_TO_CLEAR = 10
_MOST_LISTED = 20
_MISSING_RENDERS = 200  # Even if only a tenth of all ads is displayed, chance gives such a run once in 10^9.
_RENDER_WAIT_MS = 60_000
_STALLED_MS = 60_000  # Kafka's own producers abort a transaction after this long, unless they are set otherwise.
# A part that fails again within this time is in the same outage, so its alarm does not flap.
_SETTLE_MS = 1000


@dataclass
class _BadShare:
    """Judges the share of bad events, in samples large enough that chance cannot raise it."""

    bad: tuple[str, ...]
    among: tuple[str, ...]
    raise_above: float
    clear_below: float
    least: int
    least_bad: int = 10
    # Old impressions go on getting late clicks while traffic is quiet. So a sample must also hold this many new
    # impressions for each one that was open when it began.
    turnover: float = 0
    lasting_s: float = 0  # The share must stay high from one sample until another this much later.
    start: MetricsSnapshot | None = None
    high_since: int | None = None

    def judge(self, now: MetricsSnapshot) -> Verdict:
        start = self.start or MetricsSnapshot(0)
        bad, among, shown = (now.total(*names) - start.total(*names) for names in (self.bad, self.among, SHOWN))
        if among < self.least or shown < self.turnover * start.open_impressions:
            return None, {}
        self.start, share = now, bad / among
        if share <= self.raise_above or bad < self.least_bad:
            self.high_since = None
        elif self.high_since is None:
            self.high_since = now.at_ms
        has_lasted = self.high_since is not None and now.at_ms - self.high_since >= 1000 * self.lasting_s
        verdict = _verdict(has_lasted, share < self.clear_below)
        return verdict, {"share": round(share, 4), "out_of": among}


class _MissingRenders:
    """Judges whether renders have stopped: many ads were decided since the last one, and a while has passed since."""

    def __init__(self) -> None:
        self._at_last_render = MetricsSnapshot(0)
        self._overdue_at: int | None = None
        self._renders_when_stopped = 0

    def judge(self, now: MetricsSnapshot) -> Verdict:
        renders = now.counts["renders"]
        if renders > self._at_last_render.counts["renders"]:
            self._at_last_render, self._overdue_at = now, None
        missing = now.total(*SHOWN) - self._at_last_render.total(*SHOWN)
        if missing >= _MISSING_RENDERS and self._overdue_at is None:
            self._overdue_at = now.at_ms + _RENDER_WAIT_MS
        if stopped := self._overdue_at is not None and now.at_ms >= self._overdue_at:
            self._renders_when_stopped = renders
        return _verdict(stopped, renders >= self._renders_when_stopped + _EVENTS_TO_CLEAR), {"unrendered": missing}


class FeedProgress:
    """Times how long this worker takes to read what a topic held at some moment. It finds stuck and slow feeds."""

    def __init__(self) -> None:
        self._goal: list[int] = []
        self._set_at = 0

    def judge(self, next_offsets: Mapping[int, int], ends: list[int], now: int) -> Verdict:
        goal = dict(enumerate(map(min, self._goal, ends)))  # A topic that was created again has lower offsets.
        behind = {partition: at for partition, at in next_offsets.items() if at < goal.get(partition, 0)}
        waited_ms = now - self._set_at
        if behind:
            unread = sum(ends[partition] - at for partition, at in behind.items())
            return waited_ms >= _STALLED_MS or None, {"offsets": behind, "unread": unread}
        self._goal, self._set_at = ends, now
        # Reaching one goal late does not mean that the feed has caught up.
        return False if waited_ms < _STALLED_MS / 2 else None, {}


def _verdict(raises: bool, clears: bool) -> bool | None:
    """Return None between the two thresholds. That leaves an alarm as it is, so that it does not flap."""
    return True if raises else False if clears else None


class Alarms:
    """Keeps which alarms are up, and logs each change."""

    def __init__(self, settings: Settings) -> None:
        self.raised: dict[str, int] = {}  # When each alarm that is up was raised.
        self.times_raised = dict.fromkeys(ADVICE, 0)
        self._unreported: set[str] = set()
        self._lock = threading.Lock()  # A stuck loop's alarm is raised from another thread.
        self._overdue_s = max(10, 5 * settings.checkpoint_s)
        self._last = MetricsSnapshot(0)
        self._credited_when_paused = 0
        self._judges: dict[str, _BadShare | _MissingRenders] = {
            "clicks_unmatched": _BadShare(_UNMATCHED, (*_UNMATCHED, "all_matched"), 0.5, 0.2, 20, turnover=0.03),
            "clicks_late": _BadShare(("late",), ("late", "credited"), 0.2, 0.1, 100, turnover=1),
            "invalid_clicks_surging": _BadShare(("invalid",), ("invalid", "credited"), 0.1, 0.03, 50),
            "falling_behind": _BadShare(("slow",), REASONS, 0.25, 0.01, 20),
            # A handover makes a few seconds of requests stale, if their deadlines are short.
            "requests_stale": _BadShare(("stale",), REASONS, 0.05, 0.01, 100, least_bad=6, lasting_s=15),
            "dead_letters_rising": _BadShare(("dead_letters",), ("dead_letters", *REASONS), 0.01, 0.001, 20),
            "nothing_eligible": _BadShare(("no_eligible_ad",), ("no_eligible_ad", *SHOWN), 0.9, 0.5, 20),
        }
        # Clicks are so few beside requests that many of them can be lost without raising dead_letters_rising.
        for role in ("clicks", "renders"):
            lost = f"dead_letters/{settings.topic(role)}"
            self._judges[f"{role}_unreadable"] = _BadShare((lost,), (lost, f"{role}_read"), 0.05, 0.01, 200)
        if settings.renders:
            self._judges["renders_stopped"] = _MissingRenders()

    def review(self, now: MetricsSnapshot) -> None:
        """Raise or clear the alarms that depend on how the counts have changed since the last review."""
        verdicts = {name: judge.judge(now) for name, judge in self._judges.items()}
        last, self._last = self._last, now
        if now.total("dead_letters", *REASONS) == last.total("dead_letters", *REASONS):
            # With no request handled there is no latency to judge: the worker is either stuck or idle.
            lags = [snapshot.lag.get("requests", 0) for snapshot in (last, now)]
            verdicts["falling_behind"] = _verdict(all(lags), not any(lags)), {"lag": lags[-1]}

        held_back = now.counts["caps_full"] - last.counts["caps_full"]
        verdicts["caps_full"] = (
            _verdict(held_back > 0, now.total(*REASONS) > last.total(*REASONS)),
            {"requests": held_back},
        )

        verdicts["goal_at_risk"] = bool(now.goals_at_risk), {"goals": now.goals_at_risk[:_MOST_LISTED]}

        if now.learning_paused:
            self._credited_when_paused = now.counts["credited"]
        resumed = now.counts["credited"] >= self._credited_when_paused + _EVENTS_TO_CLEAR
        verdicts["clicks_stopped"] = _verdict(now.learning_paused, resumed), {}

        # What a worker can no longer see is for the new owner of its shards to judge.
        if not now.has_shard_0:
            verdicts |= {name: (False, {}) for name in ("clicks_unmatched", "clicks_unreadable", "renders_unreadable")}
        if not now.shards:
            verdicts = {name: (False, {}) for name in verdicts}
        age_s = now.checkpoint_age_s
        verdicts["checkpoints_failing"] = age_s > self._overdue_s, {"checkpoint_age_s": round(age_s, 1)}
        self.apply(verdicts, now.at_ms)

    def apply(self, verdicts: Mapping[str, Verdict], now_ms: int) -> None:
        """Raise each alarm whose verdict is True and clear each whose verdict is False, unless it already is."""
        with self._lock:
            for name, (verdict, details) in verdicts.items():
                if verdict and name not in self.raised:
                    self.raised[name] = now_ms
                    self.times_raised[name] += 1
                    self._unreported.add(name)
                    log.error("alarm_raised", alarm=name, cause=ADVICE[name][0], fix=ADVICE[name][1], **details)
                elif verdict is False and name in self.raised:
                    log.warning("alarm_cleared", alarm=name, after_s=round((now_ms - self.raised.pop(name)) / 1000))

    def report(self) -> list[str]:
        """List the alarms that are up, and those that came and went since the last report."""
        with self._lock:
            names, self._unreported = self._unreported | self.raised.keys(), set()
        return sorted(names)


@dataclass(frozen=True)
class _Part:
    """A part of the worker that can fail, with the alarm that its failure raises."""

    alarm: str
    stops_serving: bool = False  # The worker is not ready while this lasts.
    normal_for_s: float = 0  # A shorter one happens in any rollout, and raises nothing.
    ends_after_s: float | None = None  # With no new failure for this long it is over, as there may be no next attempt.


PARTS = {
    "kafka": _Part("kafka_unavailable", stops_serving=True),
    "database": _Part("database_unavailable"),
    "registry": _Part("registry_unavailable", stops_serving=True),
    "partitions": _Part("partitions_unavailable", stops_serving=True),
    "rewind": _Part("database_rewound"),
    "model_change": _Part("model_change_lost", ends_after_s=3600),
    "policy": _Part("policy_failing", ends_after_s=30),
    "recovery": _Part("recovery_slow", normal_for_s=30),
    "rebuild": _Part("rebuilding_state"),
    "decisions": _Part("decisions_refused", stops_serving=True, ends_after_s=30),
    "replies": _Part("replies_refused", ends_after_s=30),
    "reply_partition": _Part("replies_misaddressed", ends_after_s=30),
    "dead-letters": _Part("dead_letters_refused", ends_after_s=30),
    "forwards": _Part("forwards_refused", ends_after_s=30),
}
# These also log an event of their own, such as kafka_unavailable and kafka_recovered.
_SERVICES = ("kafka", "database", "registry", "partitions")


@dataclass
class _Outage:
    cause: str
    began_at: int
    failed_at: int
    ended_at: int | None = None


class Outages:
    """Follows which parts are failing. Times are the clock's elapsed milliseconds."""

    def __init__(self) -> None:
        self.failing: frozenset[str] = frozenset()  # Replaced whole, because the probes read it from another thread.
        self._outages: dict[str, _Outage] = {}

    def begin(self, part: str, cause: str, now: int) -> None:
        earlier = self._outages.get(part)
        continues = earlier is not None and (part in self.failing or not PARTS[part].normal_for_s)
        self._outages[part] = _Outage(cause, earlier.began_at if earlier and continues else now, now)
        if part not in self.failing:
            self.failing |= {part}
            if part in _SERVICES:
                log.error(f"{part}_unavailable", cause=cause)

    def end(self, part: str, now: int) -> None:
        if part in self.failing:
            self.failing -= {part}
            self._outages[part].ended_at = now
            if part in _SERVICES:
                log.info(f"{part}_recovered")

    def verdicts(self, now: int) -> dict[str, Verdict]:
        """Return for each recent outage whether its alarm should be up, with the details to log."""
        verdicts: dict[str, Verdict] = {}
        for part, outage in list(self._outages.items()):
            kind = PARTS[part]
            if kind.ends_after_s is not None and now - outage.failed_at >= 1000 * kind.ends_after_s:
                self.end(part, now)
            is_over = outage.ended_at is not None and now - outage.ended_at >= _SETTLE_MS
            lasted_ms = (now if outage.ended_at is None else outage.ended_at) - outage.began_at
            verdicts[kind.alarm] = not is_over and lasted_ms >= 1000 * kind.normal_for_s, {"detail": outage.cause}
            if is_over:
                del self._outages[part]
        return verdicts
