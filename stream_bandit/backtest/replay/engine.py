"""Takes an engine through a log, so that it sees the catalog as it was, and each click when it arrived."""

import numpy as np

from stream_bandit.backtest.log import BLOCK_ROWS, NEVER, Log, Progress, no_progress
from stream_bandit.backtest.replay.steps import Step, steps_of
from stream_bandit.columns.fifo import concatenate, take
from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.engine import CLICK, ChoiceSet, Core, DecisionRows, Events, Options, Reason, Watermarks
from stream_bandit.evidence.ledger import is_bookkeeping
from stream_bandit.policies import Policy

_WARM_STEPS, _SHORTEST_WARM_STEP = 40, 256


class ReplayEngine:
    """A Core that is told of a log's impressions, and of each click only once the click's time has come."""

    def __init__(self, log: Log, options: Options, policy: Policy | None = None) -> None:
        options = options.model_copy(update=log.settings)
        # With no click times every outcome is known at once, and a long window would only delay learning.
        window_s = options.window_s if log.delayed else 0.001
        # A log holds only what was rendered, so nothing here waits for a render.
        options = options.model_copy(update={"window_s": window_s, "renders": False})
        # Rows that have no times may be sorted by anything, so a run without clicks says nothing about the tracker.
        self.core = Core(options, watches_tracker=log.timed, policy=policy)
        self._history, self._applied = log.catalog, 0
        self._ad_ids = np.array([*log.catalog.ad_ids, None], object)
        self._future_clicks: Arrays = {"key": np.empty(0, np.uint64), "time": np.empty(0, np.int64)}

    def choices_for(self, step: Step) -> ChoiceSet:
        """Catch up with all that happened before the step's first row, and return the choices for its rows."""
        changes, self._applied = self._history.changes_to(self._applied, step.catalog_offset)
        self.core.update_catalog(changes)
        self.advance_to(max(int(step.requests.time[0]), self.core.metrics().watermarks.events))
        # Limits and caps are not enforced again: a candidate sees only a sample of the traffic that filled them.
        held_back = step.records["held_back"] if "held_back" in step.records.schema.names else None
        return self.core.probabilities(step.requests, held_back)

    def advance_to(self, now: int) -> None:
        """Deliver the clicks that had arrived by `now`, in epoch milliseconds, and advance the engine to that time."""
        arrived = self._future_clicks["time"] <= now
        if arrived.any():
            clicks, self._future_clicks = take(self._future_clicks, arrived), take(self._future_clicks, ~arrived)
            blank = np.zeros(len(clicks["key"]), np.int64)
            self.core.observe(CLICK, Events(clicks["key"], blank, clicks["time"], blank.astype(np.uint64), blank))
        self.core.advance(Watermarks(now))

    def record_shown(
        self, step: Step, choices: ChoiceSet, rows: Array, ad: Array, propensity: Array, click_time: Array
    ) -> None:
        """Count these rows' ads as shown. The last three arguments have a value for every row of the step."""
        if not len(rows):
            return
        self.core.show(step.requests, choices.features, self._decisions(rows, ad, propensity))
        clicks = {"key": step.requests.key[rows], "time": click_time[rows]}
        self._future_clicks = concatenate([self._future_clicks, take(clicks, clicks["time"] != NEVER)])

    def record_weighted(self, step: Step, choices: ChoiceSet, propensity: Array) -> None:
        """Learn at once from all the step's rows, each as so many impressions as its sampling weight says."""
        decisions, tries = self._decisions(np.arange(len(step)), step.ad, propensity), step.sample_weight
        self.core.learn_totals(step.requests, choices.features, decisions, tries, tries * step.clicked)

    def _decisions(self, rows: Array, ad: Array, propensity: Array) -> DecisionRows:
        reasons = np.full(len(rows), Reason.policy.value, np.int8)
        return DecisionRows.one_each(ad[rows], propensity[rows], reasons, self._ad_ids)._replace(request=rows)


def evidence_from(
    log: Log,
    options: Options,
    progress: Progress = no_progress,
    policy: Policy | None = None,
    for_engine: Core | None = None,
) -> Arrays:
    """Return the evidence that an engine would have after serving the log, for a warm start.

    Counts and spend are left out, since this was another system's traffic. Numbers are binned by those seen first, so
    `for_engine`, which is to have the evidence, is left with the same bins.
    """
    engine, done = ReplayEngine(log, options, policy), 0
    if for_engine:
        engine.core.copy_encoding(for_engine)
    even = 1 / len(log.catalog.ad_ids)
    # Telling correlated features apart takes the lifts of earlier steps, so even a short log needs many steps.
    for step in steps_of(log, min(max(log.rows // _WARM_STEPS, _SHORTEST_WARM_STEP), BLOCK_ROWS)):
        choices, rows = engine.choices_for(step), np.arange(len(step))
        propensity = np.nan_to_num(step.propensity, nan=even)
        if log.heaviest:
            engine.record_weighted(step, choices, propensity)
        elif step.outcomes is None:
            engine.record_shown(step, choices, rows, step.ad, propensity, step.click_time)
        else:
            keys = step.requests.key
            for ad, clicked in enumerate(step.outcomes.T):
                step.requests.key = keys + np.uint64(ad)
                click_time = np.where(clicked, step.requests.time, NEVER)
                engine.record_shown(step, choices, rows, np.full(len(step), ad), np.ones(len(step)), click_time)
        done += len(step)
        last = int(step.requests.time[-1])
        progress("Learning", done, log.rows)
    engine.advance_to(last + round(engine.core.options().window_s * 1000))
    if for_engine:
        for_engine.copy_encoding(engine.core)
    return {name: sums for name, sums in engine.core.checkpoint().evidence.items() if not is_bookkeeping(name)}
