"""Runs one player through one world, a batch at a time, with clicks arriving late."""

import numpy as np
import pyarrow as pa

from benchmarks.regret.worlds import WINDOW_S, World
from stream_bandit import Engine

_START_MS = 1_750_000_000_000


class OurPlayer:
    """Ads, requests and context values are numbers here, and text in the engine."""

    def __init__(self, world: World, policy: str, **options):
        self._world = world
        self.engine = Engine(policy, window_s=WINDOW_S, seed=world.seed, **options)

    def change_ads(self, added, removed):
        self.engine.upsert_ads({"ad_id": str(ad), "features": self._world.ad_features[ad]} for ad in added)
        self.engine.remove_ads(str(ad) for ad in removed)

    def decide(self, requests, times, context):
        chosen = self.engine.decide(requests, times, context=context or None).ad_id
        return pa.array(chosen).cast(pa.int64()).to_numpy()

    def observe(self, requests, times, now):
        self.engine.observe_clicks(requests, times)
        self.engine.advance(now)


def play(world: World, player) -> np.ndarray:
    """Expected regret so far at each step, as a share of uniform choice's regret over the whole run."""
    rng, size = np.random.default_rng(world.seed), world.batch
    live = np.zeros(world.rates.shape[1], bool)
    clicked, click_times = np.empty(0, np.int64), np.empty(0, np.int64)
    regret, uniform_regret = [], 0.0
    for step, base in enumerate(world.rates):
        if (live != (base > 0)).any():
            player.change_ads(np.flatnonzero(~live & (base > 0)).tolist(), np.flatnonzero(live & (base == 0)).tolist())
            live = base > 0
        requests = np.arange(step * size, (step + 1) * size)
        times = _START_MS + (requests * world.step_s * 1000 / size).astype(np.int64)
        context = {name: rng.choice(len(shares), size, p=shares) for name, shares in world.shares.items()}
        rates = base[None]
        for name, values in context.items():
            rates = rates * world.lifts[name][values]
        rates = np.minimum(rates, 0.9)

        ads = player.decide(requests, times, context)
        assert live[ads].all()
        earned = np.broadcast_to(rates, (size, len(base)))[np.arange(size), ads]
        best = rates.max(axis=1).mean()
        regret.append(best - earned.mean())
        uniform_regret += best - rates[:, live].mean()

        delays = world.median_delay_s * np.exp(world.delay_spread * rng.normal(size=size))
        hit = (rng.random(size) < earned) & (delays <= WINDOW_S)
        clicked = np.append(clicked, requests[hit])
        click_times = np.append(click_times, times[hit] + (1000 * delays[hit]).astype(np.int64))
        due = click_times <= times[-1]
        player.observe(clicked[due], click_times[due], int(times[-1]))
        clicked, click_times = clicked[~due], click_times[~due]
    return np.cumsum(regret) / uniform_regret
