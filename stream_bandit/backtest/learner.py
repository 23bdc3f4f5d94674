"""An engine that lives through a log: it sees the catalog as it was, and each click when it arrived."""

import numpy as np

from stream_bandit.backtest.log import Log
from stream_bandit.backtest.steps import NEVER, Step
from stream_bandit.columns.fifo import concatenate, take
from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.columns.ragged import Ragged
from stream_bandit.engine.bandit import Bandit, Options
from stream_bandit.engine.batches import Choices, Clicks, Reason
from stream_bandit.engine.chooser import Chooser
from stream_bandit.engine.eligibility import Eligibility


class Learner:
    def __init__(self, log: Log, options: Options) -> None:
        # With no click times every outcome is known at once, and a long window would only delay learning.
        window_s = options.window_s if log.delayed else 0.001
        # A log holds only what was rendered, so nothing here waits for a render.
        self.bandit = Bandit(options.model_copy(update={"window_s": window_s, "renders": False}))
        # Slots are given out in this order, so an ad's slot is its place in `ad_ids`.
        self.bandit.catalog.slots_of(log.catalog.ad_ids)
        self._history, self._applied = log.catalog, 0
        self._due: Arrays = {"key": np.empty(0, np.uint64), "time": np.empty(0, np.int64)}

    def reach(self, step: Step) -> tuple[Chooser, Eligibility]:
        """Catch up with all that happened before the step's first row, and get ready to decide its rows."""
        self._applied = self._history.move(self.bandit.catalog, self._applied, step.catalog_offset)
        self.wait_until(max(int(step.requests.time[0]), self.bandit.join.clicks_through))
        self.bandit.tick(step.requests.time)
        chooser = self.bandit.prepare(len(step))
        # Limits and caps are not enforced again: a candidate sees only a sample of the traffic that filled them.
        held = None
        if (rules := chooser.rules) and len(rules.held_back.holdable) and "held_back" in step.records.schema.names:
            held = rules.held_back.read(step.records["held_back"])
        return chooser, chooser.eligibility(step.requests, held=held)

    def wait_until(self, now: int) -> None:
        arrived = self._due["time"] <= now
        if arrived.any():
            clicks, self._due = take(self._due, arrived), take(self._due, ~arrived)
            blank = np.zeros(len(clicks["key"]), np.int64)
            self.bandit.observe(Clicks(clicks["key"], blank, clicks["time"], blank.astype(np.uint64), blank), now)
        self.bandit.advance(now)

    def show(self, step: Step, features: Ragged, rows: Array, ad: Array, propensity: Array, click_time: Array) -> None:
        """Count these rows' ads as shown. The last three arguments have a value for every row of the step."""
        if not len(rows):
            return
        requests = step.requests.take(rows)
        choices = Choices.none(len(rows), Reason.policy)
        choices.ad[:], choices.propensity[:] = ad[rows], propensity[rows]
        self.bandit.open(requests, features.take(rows), choices)
        clicks = {"key": requests.key, "time": click_time[rows]}
        self._due = concatenate([self._due, take(clicks, clicks["time"] != NEVER)])
