"""Which ads each row of a log could have shown, whatever the policy."""

from typing import NamedTuple

import numpy as np

from stream_bandit.backtest.log import Log
from stream_bandit.backtest.replay.engine import ReplayEngine
from stream_bandit.backtest.replay.steps import Step
from stream_bandit.columns.kernel import Array
from stream_bandit.engine import Options


class EligibleAds(NamedTuple):
    """The eligible ads of a step's rows. Rows that have the same ones share a group."""

    group: Array  # [rows]
    table: Array  # [groups, watched ads] 1 where the ad is eligible, and otherwise 0.
    size: Array  # [rows] How many ads are eligible, watched or not.
    has_logged: Array  # [rows] Whether the logged ad is among them.


class Eligibility:
    """Asks an engine that learns nothing, so that the rules are applied exactly as they are for the candidates."""

    def __init__(self, log: Log, options: Options, watched: Array) -> None:
        """`watched` holds the indexes of the ads that get a column in the result's table."""
        self._engine = ReplayEngine(log, options.model_copy(update={"policy": "random"}))
        self._ads, self._has_rules, self._watched = log.catalog.ad_index, log.catalog.has_rules, watched
        self._active: tuple[int, Array] | None = None  # A catalog offset, and which ads were active there.

    def of(self, step: Step) -> EligibleAds:
        requests, rows = step.requests, len(step)
        if self._has_rules or requests.restricted.any() or len(requests.exclude.values):
            return self._row_by_row(step)
        if not self._active or self._active[0] != step.catalog_offset:
            is_active = self._engine.choices_for(step).ads.find(self._ads.keys) >= 0
            self._active = step.catalog_offset, np.append(is_active, False)
        active = self._active[1]
        table = active[None, self._watched] * 1.0
        return EligibleAds(np.zeros(rows, np.int64), table, np.full(rows, active.sum()), active[step.ad])

    def _row_by_row(self, step: Step) -> EligibleAds:
        choices, rows = self._engine.choices_for(step), np.arange(len(step))
        watched = choices.ads.find(self._ads.keys[self._watched])
        group, count = np.zeros((2, len(step)), np.int64)
        tables: list[Array] = []
        for block in choices.blocks:
            group[block.requests] = block.group + sum(map(len, tables))
            count[block.requests] = block.eligible[block.group]
            example = np.empty(len(block.eligible), np.int64)
            example[block.group] = block.requests
            allowed = choices.are_eligible(example.repeat(len(watched)), np.tile(watched, len(example)))
            tables.append(allowed.reshape(len(example), len(watched)) * 1.0)
        logged = np.append(choices.ads.find(self._ads.keys), -1)[step.ad]
        return EligibleAds(group, np.concatenate(tables), count, choices.are_eligible(rows, logged))
