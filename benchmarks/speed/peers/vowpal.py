"""Vowpal Wabbit's contextual bandit, one request a call."""

import random

import vowpalwabbit


class Vowpal:
    def __init__(self, ads):
        self._ads, self._rng = ads, random.Random(1)
        self._vw = vowpalwabbit.Workspace("--cb_explore_adf --squarecb -q ca --quiet")
        self._actions = [f"|a {ad}" for ad in ads]

    def choose(self, context):
        """The ad, its propensity, and what `learn` needs later."""
        shared = "shared |c " + " ".join(f"{name}={value}" for name, value in context.items())
        chances = self._vw.predict([shared, *self._actions])
        [index] = self._rng.choices(range(len(chances)), chances)
        return self._ads[index], chances[index], (shared, index)

    def learn(self, shown, click):
        # Only the ad that was shown is updated, so the other actions need not be parsed again.
        shared, index = shown
        self._vw.learn([shared, f"0:{-click}:1 {self._actions[index]}"])
