"""How often the intervals of `Engine.predict` hold the true click rate: python -m benchmarks.predictions"""

import argparse

import numpy as np
import pyarrow as pa

from stream_bandit import Engine

ADS, BATCHES, START = 8, 40, 1_750_000_000_000
WARM = "warm_start"


class World:
    """Each ad's rate is its own base, times a lift for each feature that matters."""

    def __init__(self, kind, seed):
        rng = np.random.default_rng([seed, 1])
        self.kind, self.base = kind, 0.04 * rng.lognormal(0, 0.3, ADS)
        self.by_geo, self.by_device, self.by_pair = (rng.lognormal(0, 0.4, (size, ADS)) for size in (4, 3, 12))
        self.slope = rng.normal(0, 0.4, ADS)

    def visitors(self, count, rng):
        """Return some requests' features, and every ad's true rate for each."""
        geo, device, age = rng.integers(4, size=count), rng.integers(3, size=count), rng.uniform(-1.7, 1.7, count)
        language = np.where(rng.random(count) < 0.8, geo, rng.integers(4, size=count))
        context, lifts = {
            "no feature matters": ({"geo": geo, "device": device}, np.ones((count, ADS))),
            "one feature": ({"geo": geo}, self.by_geo[geo]),
            "two features": ({"geo": geo, "device": device}, self.by_geo[geo] * self.by_device[device]),
            "a feature and its near copy": ({"geo": geo, "language": language}, self.by_geo[geo]),
            "a number": ({}, np.exp(age[:, None] * self.slope)),
            "a combination of two": ({"geo": geo, "device": device}, self.by_pair[3 * geo + device]),
        }[self.kind]
        numbers = {"age": age} if self.kind == "a number" else {}
        return {"context": context, "numbers": numbers}, np.minimum(self.base * lifts, 1)


KINDS = (
    "no feature matters",
    "one feature",
    "two features",
    "a feature and its near copy",
    "a number",
    "a combination of two",
)


def warm_start(engine, world, requests, rng):
    """Teach the engine from a log of even rotation."""
    (features, rates), shown = world.visitors(requests, rng), rng.integers(ADS, size=requests)
    log = {"ad_id": shown, "click": rng.random(requests) < rates[np.arange(requests), shown]}
    log |= features["context"] | features["numbers"]
    engine.warm_start(pa.table(log), **{field: list(columns) for field, columns in features.items()})


def trial(kind, policy, requests, seed):
    """Serve a world, and return the share of intervals that hold the truth, and their median ratio of high to low."""
    world, rng, size = World(kind, seed), np.random.default_rng([seed, 2]), requests // BATCHES
    engine = Engine("auto" if policy == WARM else policy, window_s=10, seed=seed)
    engine.upsert_ads({"ad_id": ad} for ad in range(ADS))
    if policy == WARM:
        warm_start(engine, world, requests, rng)
    for batch in range(BATCHES * (policy != WARM)):
        ids, now = np.arange(size) + batch * size, START + 20_000 * batch
        features, rates = world.visitors(size, rng)
        shown = engine.decide(ids, now, **features).ad_id.astype(int)
        engine.observe_clicks(ids[rng.random(size) < rates[np.arange(size), shown]], now + 1000)
    engine.advance(START + 20_000 * BATCHES)
    features, rates = world.visitors(300, rng)
    found = engine.predict(**features)
    return np.mean((found.low <= rates) & (rates <= found.high)), np.median(found.high / found.low)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    seeds = range(100, 100 + parser.parse_args().seeds)  # The intervals were tuned on lower seeds.
    runs = [(policy, requests) for policy in ("auto", "thompson", WARM) for requests in (4000, 100_000)]
    print("| What sets the rate |", " | ".join(f"`{policy}`, {requests:,}" for policy, requests in runs), "|")
    print("| --- " * (1 + len(runs)) + "|")
    for kind in KINDS:
        means = (np.mean([trial(kind, *run, seed) for seed in seeds], axis=0) for run in runs)
        print(
            f"| {kind.capitalize()} |",
            " | ".join(f"{held:.0%} ({ratio:.1f})" for held, ratio in means),
            "|",
            flush=True,
        )


if __name__ == "__main__":
    main()
