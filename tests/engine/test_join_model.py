"""The join, against the same rules written with plain dicts."""

import random
from collections import Counter

import pytest

from stream_bandit import Engine
from tests.engine.helpers import NOON, books, engine_with

WINDOW_MS, GRACE_MS, STEP_MS, STEPS = 60_000, 120_000, 10_000, 60


class PlainJoin:
    def __init__(self):
        self.open, self.held, self.clicked = {}, {}, set()
        self.totals, self.shown, self.rewarded = Counter(), Counter(), Counter()

    def show(self, request_id, time, ad_id):
        if request_id in self.open:
            assert ad_id == self.open[request_id][1]
            self.totals["retries"] += 1
            return
        self.open[request_id] = time, ad_id
        self.totals["requests"] += 1
        self.shown[ad_id] += 1
        for click in self.held.pop(request_id, []):
            self.click(request_id, *click)

    def click(self, request_id, time, named):
        if request_id not in self.open:
            self.held.setdefault(request_id, []).append((time, named))
            return
        shown_at, ad_id = self.open[request_id]
        if named not in (None, ad_id):
            self.totals["mismatched_clicks"] += 1
        elif time > shown_at + WINDOW_MS:
            self.totals["late_clicks"] += 1
        elif request_id in self.clicked:
            self.totals["duplicate_clicks"] += 1
        else:
            self.clicked.add(request_id)
            self.totals["clicks"] += 1
            self.rewarded[ad_id] += 1

    def advance(self, through):
        self.open = {key: row for key, row in self.open.items() if row[0] >= through - WINDOW_MS - GRACE_MS}


def schedule(luck):
    """For each step, the requests and the clicks that are read in it."""
    requests, clicks = ([[] for _ in range(STEPS + 40)] for _ in range(2))
    for number in range(3000):
        step = luck.randrange(2, STEPS)
        request = f"r{number}", NOON + step * STEP_MS + luck.randrange(-15_000, 15_000)
        if luck.random() < 0.95:
            requests[step].append(request)
            if luck.random() < 0.1:
                requests[step + luck.randrange(3)].append(request)
        while luck.random() < 0.5:
            time = request[1] + luck.choice([WINDOW_MS, WINDOW_MS + 1, luck.randrange(-1000, 90_000)])
            clicks[step + luck.randrange(-2, 25)].append((request[0], time, luck.choice([None, None, "A", "B"])))
    return zip(requests, clicks, strict=True)


@pytest.mark.parametrize("seed", range(10))
def test_the_engine_keeps_the_same_books_as_plain_dicts(seed):
    luck, engine, model = random.Random(seed), engine_with("ABC", seed=seed), PlainJoin()

    for step, (requests, clicks) in enumerate(schedule(luck)):
        for side in (engine, model):
            side.advance(NOON + step * STEP_MS)
        out = engine.decide([row[0] for row in requests], [row[1] for row in requests])
        for request, ad_id in zip(requests, out.ad_id, strict=True):
            model.show(*request, ad_id)
        names, times, named = ([click[field] for click in clicks] for field in range(3))
        engine.observe_clicks(names, times, ad_id=named)
        for click in clicks:
            model.click(*click)
        if luck.random() < 0.1:
            engine = Engine.restore(engine.snapshot())
        assert books(engine) == {ad: (model.shown[ad], model.rewarded[ad]) for ad in "ABC"}

    model.totals["orphan_clicks"] = sum(map(len, model.held.values()))
    assert +Counter(engine.totals()) == model.totals
    assert len(model.totals) == 7
    assert [arm["rate"] for arm in engine.arms()] == pytest.approx([model.rewarded[a] / model.shown[a] for a in "ABC"])
