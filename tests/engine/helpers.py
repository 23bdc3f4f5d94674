import numpy as np

from stream_bandit import Engine
from stream_bandit.policies import POLICIES

NOON = 1_751_371_200_000
EVERY_POLICY = ["fixed:ad=A" if name == "fixed" else name for name in POLICIES]


def engine_with(ad_ids, policy="thompson", **options):
    engine = Engine(policy, **{"window_s": 60, "seed": 7, **options})
    engine.upsert_ads([{"ad_id": ad_id} for ad_id in ad_ids])
    return engine


def ids(count, prefix="r"):
    return np.array([f"{prefix}{number}" for number in range(count)])


def books(engine):
    return {arm["ad_id"]: (arm["impressions"], arm["clicks"]) for arm in engine.arms()}


def counted(engine):
    """The totals that are not zero."""
    return {name: count for name, count in engine.totals().items() if count}


def play(engine, steps, size=50):
    """One batch a second, clicked five seconds later. Returns the decisions.

    A click is due for a fixed share of requests, whichever ad was shown, and counts only if it names that ad.
    So a run can be resumed from any step, knowing nothing of the steps before.
    """
    decisions = []
    for step in steps:
        now, luck = NOON + 1000 * step, np.random.default_rng(step)
        context, numbers = {"geo": luck.choice(["de", "fr"], size)}, {"age": luck.uniform(18, 80, size)}
        out = engine.decide(ids(size, f"s{step}-"), now, context=context, numbers=numbers)
        decisions += zip(out.ad_id.tolist(), out.propensity.tolist(), out.reason.tolist(), strict=True)
        liked = luck.choice(["A", "B", "C"], size, p=[0.6, 0.3, 0.1])
        engine.observe_clicks(ids(size, f"s{step - 5}-")[::2], now, ad_id=liked[::2])
    return decisions
