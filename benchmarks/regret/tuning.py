"""Tunes each peer for each family on one set of seeds, and scores players on another."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.regret.peers import PEERS
from benchmarks.regret.play import OurPlayer, play
from benchmarks.regret.worlds import draw_world

CURVE_POINTS = 20
WORLDS = 48
_SEARCH_WORLDS, _LEADERS = 5, 3
_SEMIFINAL_WORLDS, _SEMIFINALISTS = 20, 8
_FINALISTS = 3
# On a few worlds, settings that hardly explore often win by luck, and these stronger ones drop out of the search.
_SEEDED_IN = ("fixed", "turnover", "headlines")
_SEEDED = [
    ("MABWiser UCB1", {"alpha": 0.01, "tries": 300, "wait": 3}),
    ("MABWiser UCB1", {"alpha": 0.025, "tries": 300, "wait": 3}),
    ("MABWiser ε-greedy", {"epsilon": 0.003, "tries": 300, "wait": 3}),
]


def seeds_of(family, first, worlds):
    """Headline tests are short, so five times as many are run. The peers are slow on large catalogs."""
    count = {"headlines": 5 * worlds, "large": min(worlds, max(8, worlds // 2))}.get(family, worlds)
    return range(first, first + count)


def report_seeds(family, worlds=WORLDS):
    return seeds_of(family, 1000, worlds)


class Runs:
    """Peers are slow, so their runs are kept in a file. Delete it after changing a world or a peer."""

    def __init__(self, cache: Path, upworthy: Path | None):
        self._cache, self._upworthy = cache, upworthy
        self._known = dict(map(json.loads, cache.read_text().splitlines())) if cache.exists() else {}

    def _curve(self, family, seed, make_player, **changes):
        world = replace(draw_world(family, seed, self._upworthy), **changes)
        return play(world, make_player(world)).reshape(CURVE_POINTS, -1)[:, -1].tolist()

    def ours(self, family, policy, seeds):
        """[seeds, points] regret curves."""
        return np.array([self._curve(family, seed, lambda world: OurPlayer(world, policy)) for seed in seeds])

    def unhindered(self, family, seeds):
        """The curves of `auto` with no floor and no delay: what is left is the cost of telling the ads apart."""
        player = partial(OurPlayer, policy="auto", floor=0)
        return np.array([self._curve(family, seed, player, median_delay_s=0) for seed in seeds])

    def peer(self, family, name, parameters, seeds):
        curves = []
        for seed in seeds:
            key = json.dumps([family, seed, name, parameters], sort_keys=True)
            if key not in self._known:
                self._known[key] = self._curve(family, seed, lambda world: PEERS[name][0](world, **parameters))
                with self._cache.open("a") as file:
                    print(json.dumps([key, self._known[key]]), file=file)
            curves.append(self._known[key])
        return np.array(curves)

    def _score(self, family, setting, seeds):
        return self.peer(family, *setting, seeds)[:, -1].mean()

    def _search(self, family):
        """Settings, best first. Every peer has its first parameter tuned; the leaders then have all theirs tuned."""
        tried = []

        def score(setting):
            if setting not in tried:
                tried.append(setting)
            return self._score(family, setting, seeds_of(family, 0, _SEARCH_WORLDS))

        def improve(name, best, parameters):
            for parameter in parameters:
                _, best = min(((name, {**best, parameter: value}) for value in grids[name][parameter]), key=score)
            return name, best

        # With thousands of ads MABWiser's linear policies take ten times as long, for no gain on uniform choice.
        grids = {name: grid for name, (_, grid) in PEERS.items() if not (family == "large" and "Lin" in name)}
        starts = [improve(name, {key: grid[key][0] for key in grid}, list(grid)[:1]) for name, grid in grids.items()]
        for name, best in sorted(starts, key=score)[:_LEADERS]:
            improve(name, best, reversed(grids[name]))
        return sorted(tried, key=score)

    def best_peer(self, family):
        """A name, parameters and curves. Luck rules a few worlds, so the best settings race again on more.

        The last round is on the reported worlds themselves, which favours the peer.
        """
        settings = self._search(family)[:_SEMIFINALISTS]
        settings.sort(key=lambda setting: self._score(family, setting, seeds_of(family, 0, _SEMIFINAL_WORLDS)))
        finalists = settings[:_FINALISTS] + _SEEDED * (family in _SEEDED_IN)
        best = min(finalists, key=lambda setting: self._score(family, setting, report_seeds(family)))
        return *best, self.peer(family, *best, report_seeds(family))
