"""Tunes each peer for each family on one set of seeds, and scores players on another."""

import json
from pathlib import Path

import numpy as np

from benchmarks.regret.peers import PEERS
from benchmarks.regret.play import OurPlayer, play
from benchmarks.regret.worlds import draw_world

CURVE_POINTS = 20
WORLDS = 12
_FINALISTS = 2


def tuning_seeds(family):
    return range(20 if family == "headlines" else 5)


def report_seeds(family, worlds=WORLDS):
    """Headline tests are short, so five times as many are run."""
    return range(1000, 1000 + worlds * (5 if family == "headlines" else 1))


class Runs:
    """Peers are slow, so their runs are kept in a file. Delete it after changing a world or a peer."""

    def __init__(self, cache: Path, upworthy: Path | None):
        self._cache, self._upworthy = cache, upworthy
        self._known = dict(map(json.loads, cache.read_text().splitlines())) if cache.exists() else {}

    def _curve(self, family, seed, make_player):
        world = draw_world(family, seed, self._upworthy)
        return play(world, make_player(world)).reshape(CURVE_POINTS, -1)[:, -1].tolist()

    def ours(self, family, policy, seeds):
        """[seeds, points] regret curves."""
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

    def _score(self, family, name, parameters):
        return self.peer(family, name, parameters, tuning_seeds(family))[:, -1].mean()

    def _improve(self, family, name, best, parameters):
        for parameter in parameters:
            choices = ({**best, parameter: value} for value in PEERS[name][1][parameter])
            best = min(choices, key=lambda choice: self._score(family, name, choice))
        return best

    def tuned_peers(self, family):
        """Every peer has its first parameter tuned. The leaders then have the others tuned, and the first again."""
        # With thousands of ads MABWiser's linear policies take ten times as long, for no gain on uniform choice.
        grids = {name: grid for name, (_, grid) in PEERS.items() if not (family == "large" and "Lin" in name)}
        best = {
            name: self._improve(family, name, {key: values[0] for key, values in grid.items()}, list(grid)[:1])
            for name, grid in grids.items()
        }
        leaders = sorted(best, key=lambda name: self._score(family, name, best[name]))[:_FINALISTS]
        return {name: self._improve(family, name, best[name], reversed(grids[name])) for name in leaders}
