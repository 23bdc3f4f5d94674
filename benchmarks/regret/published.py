"""Published experiments, run through the engine with no floor."""

import numpy as np

from stream_bandit import Engine

TEN_ADS = np.array([0.5] + [0.4] * 9)  # Chapelle and Li (2011), figure 1
_DELAYED_RATES, _MEAN_DELAYS = np.array([0.5, 0.4, 0.3]), np.array([1000, 750, 500])  # Wang et al. (2022)
_START_MS = 1_750_000_000_000


def _engine(policy, ads, seed, window_s):
    engine = Engine(policy, window_s=window_s, floor=0, seed=seed)
    engine.upsert_ads({"ad_id": str(ad)} for ad in range(ads))
    return engine


def regret_without_delay(policy, steps, seed):
    """Regret after each step on TEN_ADS. Feedback comes in batches of 2% of the steps so far."""
    engine, rng = _engine(policy, len(TEN_ADS), seed, 0.001), np.random.default_rng([seed, 1])
    shown = []
    while len(shown) < steps:
        ids, now = np.arange(len(shown), min(steps, len(shown) + 5 + len(shown) // 50)), _START_MS + 1000 * len(shown)
        ads = engine.decide(ids, now).ad_id.astype(int)
        engine.observe_clicks(ids[rng.random(len(ids)) < TEN_ADS[ads]], now)
        engine.advance(now + 1000)
        shown.extend(ads)
    return np.cumsum(TEN_ADS.max() - TEN_ADS[shown])


def textbook_thompson(steps, runs):
    """Each run's regret on TEN_ADS, one step at a time and without the engine."""
    rng, run = np.random.default_rng(0), np.arange(runs)
    hits, misses = np.ones((2, runs, len(TEN_ADS)))
    for _ in range(steps):
        ads = rng.beta(hits, misses).argmax(axis=1)
        clicked = rng.random(runs) < TEN_ADS[ads]
        hits[run, ads] += clicked
        misses[run, ads] += ~clicked
    return (hits + misses - 2) @ (TEN_ADS.max() - TEN_ADS)


def auer_bound(steps):
    gaps = TEN_ADS.max() - TEN_ADS[1:]
    return 8 * (np.log(steps) / gaps).sum() + (1 + np.pi**2 / 3) * gaps.sum()


def regret_with_delay(aware, seed):
    """600 uniform steps, then batches of 500 up to 10,000. The unaware player counts a pending click as a miss."""
    engine, rng = _engine("thompson", 3, seed, 20_000), np.random.default_rng([seed, 1])
    shown, clicked_at = np.empty(0, int), np.empty(0)
    for end in [*range(600, 10_000, 500), 10_000]:
        ids = np.arange(len(shown), end)
        if aware:
            # A step is a second. A list of one candidate forces the opening steps.
            forced = None if len(shown) else (ids % 3).astype(str)[:, None]
            ads = engine.decide(ids, _START_MS + 1000 * ids, candidates=forced).ad_id.astype(int)
        elif len(shown):
            clicks = np.bincount(shown, clicked_at < len(shown))
            ads = rng.beta(1 + clicks, 1 + np.bincount(shown) - clicks, (len(ids), 3)).argmax(axis=1)
        else:
            ads = ids % 3
        hit = rng.random(len(ids)) < _DELAYED_RATES[ads]
        shown = np.append(shown, ads)
        clicked_at = np.append(clicked_at, np.where(hit, ids + rng.exponential(_MEAN_DELAYS[ads]), np.inf))
        if aware:
            due = np.flatnonzero((clicked_at >= ids[0]) & (clicked_at < end))
            engine.observe_clicks(due, _START_MS + 1000 * clicked_at[due])
            engine.advance(_START_MS + 1000 * end)
    return (_DELAYED_RATES.max() - _DELAYED_RATES[shown]).sum()


def published_table(runs=50):
    def summary(values):
        return f"{np.mean(values):.0f} ± {np.std(values) / np.sqrt(len(values)):.0f}"

    thompson = np.array([regret_without_delay("thompson", 100_000, seed)[[9_999, -1]] for seed in range(runs)])
    ucb1 = [regret_without_delay("ucb1", 100_000, seed)[-1] for seed in range(runs // 10)]
    aware, unaware = ([regret_with_delay(aware, seed) for seed in range(4 * runs)] for aware in (True, False))
    return [
        ["Experiment", "Published", "Here"],
        ["`ucb1`, 10 ads, 10⁵ steps", f"under {auer_bound(100_000):.0f}", summary(ucb1)],
        ["`thompson`, 10 ads, 10⁴ steps", "about 240", summary(thompson[:, 0])],
        ["The same, textbook loop", "about 240", summary(textbook_thompson(10_000, runs))],
        ["`thompson`, 10 ads, 10⁵ steps", "about 325", summary(thompson[:, 1])],
        ["The same, textbook loop", "about 325", summary(textbook_thompson(100_000, runs))],
        ["`thompson`, 3 ads, delayed clicks", "148", summary(aware)],
        ["The same, ignoring the delay", "350", summary(unaware)],
    ]
