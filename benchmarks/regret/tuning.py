"""Tunes each peer for each family on one set of seeds, and scores players on another."""

import json
from pathlib import Path

import numpy as np

from benchmarks.regret.peers import PEERS
from benchmarks.regret.play import OurPlayer, play
from benchmarks.regret.worlds import draw_world

CURVE_POINTS = 20


def tuning_seeds(family):
    return range(30 if family == "headlines" else 5)


def report_seeds(family):
    return range(1000, 1100 if family == "headlines" else 1016)


class Runs:
    """Peers are slow, so their runs are kept in a file. Delete it after changing a world or a peer."""

    def __init__(self, cache: Path, upworthy: Path | None):
        self._cache, self._upworthy = cache, upworthy
        self._known = dict(map(json.loads, cache.read_text().splitlines())) if cache.exists() else {}

    def _curve(self, family, seed, make_player):
        world = draw_world(family, seed, self._upworthy)
        return play(world, make_player(world)).reshape(CURVE_POINTS, -1)[:, -1].tolist()

    def ours(self, family, policy):
        """[seeds, points] regret curves."""
        seeds = report_seeds(family)
        return np.array([self._curve(family, seed, lambda world: OurPlayer(world, policy)) for seed in seeds])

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

    def tune(self, family, name):
        """Two rounds of trying every value of one parameter at a time."""
        grid = PEERS[name][1]
        best = {parameter: values[0] for parameter, values in grid.items()}
        for parameter in 2 * list(grid):
            best = min(
                ({**best, parameter: value} for value in grid[parameter]),
                key=lambda choice: self.peer(family, name, choice, tuning_seeds(family))[:, -1].mean(),
            )
        return best


def peers_for(family):
    # With thousands of ads MABWiser's linear policies take ten times as long, and do no better than uniform choice.
    return [name for name in PEERS if not (family == "large" and "Lin" in name)]
