"""Vowpal Wabbit and MABWiser, each behind the join they are usually given: wait a fixed time, then learn."""

from collections import deque
from functools import partial

import numpy as np
import vowpalwabbit
from mabwiser.mab import MAB, LearningPolicy

from benchmarks.regret.worlds import World

_MOST_SCORES = 10_000  # a batch, from MABWiser without context; past this, its predictions are reused


class FixedWait:
    """An impression is a miss unless its click arrives within the wait."""

    def __init__(self, world: World, wait: float):
        self.world, self.rng = world, np.random.default_rng(world.seed + 1)
        self.ads = []
        # The wait is tuned as a multiple of the world's true median delay, which no live system would know.
        self._wait_ms = 1000 * min(wait * world.median_delay_s, 1800)
        self._waiting = deque()
        self._click_time = np.full(world.batch * len(world.rates), np.inf)

    def change_ads(self, added, removed):
        self.ads = [ad for ad in self.ads if ad not in removed] + added

    def decide(self, requests, times, context):
        values = np.array(list(context.values()), int).reshape(len(context), len(requests)).T
        ads = self.choose(values)
        self._waiting.append((requests, times + self._wait_ms, ads, values))
        return ads

    def observe(self, requests, times, now):
        self._click_time[requests] = times
        ready = []
        while self._waiting and (due := np.searchsorted(self._waiting[0][1], now, "right")):
            batch = self._waiting.popleft()
            ready.append([column[:due] for column in batch])
            if due < len(batch[0]):
                self._waiting.appendleft([column[due:] for column in batch])
        if ready:
            shown, deadline, ads, values = map(np.concatenate, zip(*ready, strict=True))
            self.learn(ads, values, (self._click_time[shown] <= deadline).astype(int))


class Vowpal(FixedWait):
    """Updates are unweighted (probability 1), which at these click rates does far better than 1 / propensity."""

    def __init__(self, exploration, world, wait, rate, power_t, explore):
        super().__init__(world, wait)
        self._vw = vowpalwabbit.Workspace(
            f"--cb_explore_adf {exploration} {explore} -l {rate} --power_t {power_t} -q ca -b 20 --quiet"
        )
        self._parsed = {}

    def _example(self, *key):
        """Parsing costs more than learning, so each line is parsed once."""
        if key not in self._parsed:
            if key[0] == "shared":
                line = "shared |c " + " ".join(f"f{at}={value}" for at, value in enumerate(key[1:]))
            else:
                features = " ".join(f"{name}={value}" for name, value in self.world.ad_features[key[1]].items())
                line = f"{key[0]} |a id={key[1]} |d {features}"
            self._parsed[key] = self._vw.example(line)
        return self._parsed[key]

    def choose(self, values):
        actions = [self._example("", ad) for ad in self.ads]
        contexts, group = np.unique(values, axis=0, return_inverse=True)
        chances = []
        for context in contexts.tolist():
            examples = [self._example("shared", *context), *actions]
            vowpalwabbit.pyvw.pylibvw.vw.predict_multi(self._vw, examples)
            chances.append(examples[0].get_action_scores())
        running = np.cumsum(chances, axis=1)
        luck = self.rng.random(len(values)) * running[group, -1]
        if len(contexts) == 1:
            return np.array(self.ads)[np.searchsorted(running[0], luck)]
        return np.array(self.ads)[(running[group] < luck[:, None]).sum(axis=1)]

    def learn(self, ads, values, clicks):
        for ad, context, click in zip(ads.tolist(), values.tolist(), clicks.tolist(), strict=True):
            self._vw.learn_multi([self._example("shared", *context), self._example(("0:0:1", "0:-1:1")[click], ad)])


class Mabwiser(FixedWait):
    """MABWiser's greedy policies never try an ad they know nothing of, so each new ad is first given `tries`."""

    def __init__(self, policy, world, wait, tries=0, **parameters):
        super().__init__(world, wait)
        self._policy, self._mab = policy(**parameters), None
        self._linear = policy in (LearningPolicy.LinUCB, LearningPolicy.LinTS)
        self._owed = np.full(world.rates.shape[1], tries)
        self._fitted = False

    def change_ads(self, added, removed):
        super().change_ads(added, removed)
        if self._mab is None:
            self._mab = MAB(added, self._policy, seed=self.world.seed % 2**31)
            return
        for ad in added:
            self._mab.add_arm(ad)
        for ad in removed:
            self._mab.remove_arm(ad)

    def _one_hot(self, values):
        columns = [np.eye(len(shares))[values[:, at]] for at, shares in enumerate(self.world.shares.values())]
        return np.hstack([np.ones((len(values), 1)), *columns])

    def choose(self, values):
        ads, size = np.array(self.ads), len(values)
        if not self._fitted:
            chosen = self.rng.choice(ads, size)
        elif self._linear and values.size:
            chosen = np.array(self._mab.predict(self._one_hot(values)))
        else:
            rows = min(size, max(8, _MOST_SCORES // len(ads)))
            chosen = np.resize(self._mab.predict(np.ones((rows, 1))), size)
        owed = self.rng.permutation(np.repeat(ads, self._owed[ads].clip(0, size)))[:size]
        chosen[: len(owed)] = owed
        np.subtract.at(self._owed, chosen, 1)
        return chosen

    def learn(self, ads, values, clicks):
        live = np.isin(ads, self.ads)
        if live.any():
            self._mab.partial_fit(ads[live], clicks[live], self._one_hot(values[live]) if self._linear else None)
            self._fitted = True


# Each peer, and the values searched for each parameter. The search starts from the first of each.
_WAIT = {"wait": (10, 1, 3, 30)}
_VW = {"rate": (0.01, 0.003, 0.03, 0.1), "power_t": (0.5, 0), **_WAIT}
_TRIES = {"tries": (30, 1, 300, 1000), **_WAIT}
PEERS = {
    "VW epsilon": (partial(Vowpal, "--epsilon"), {"explore": (0.02, 0.01, 0.05, 0.1), **_VW}),
    "VW SquareCB": (partial(Vowpal, "--squarecb --gamma_scale"), {"explore": (300, 30, 100, 1000, 3000), **_VW}),
    "MABWiser Thompson": (partial(Mabwiser, LearningPolicy.ThompsonSampling), _WAIT),
    "MABWiser UCB1": (
        partial(Mabwiser, LearningPolicy.UCB1),
        {"alpha": (0.05, 0.005, 0.01, 0.025, 0.1, 0.2), **_TRIES},
    ),
    "MABWiser ε-greedy": (
        partial(Mabwiser, LearningPolicy.EpsilonGreedy),
        {"epsilon": (0.05, 0.003, 0.01, 0.15), **_TRIES},
    ),
    "MABWiser LinUCB": (
        partial(Mabwiser, LearningPolicy.LinUCB),
        {"alpha": (0.2, 0.05, 0.1, 0.4), "l2_lambda": (10, 1, 100), **_WAIT},
    ),
    "MABWiser LinTS": (
        partial(Mabwiser, LearningPolicy.LinTS),
        {"alpha": (0.1, 0.025, 0.05, 0.2), "l2_lambda": (10, 1, 100), **_WAIT},
    ),
}
