"""Requests that a policy cannot tell apart, and the ads that compete for them."""

from dataclasses import dataclass

import numpy as np

from stream_bandit.columns.kernel import Array


@dataclass(frozen=True)
class Groups:
    ads: Array  # [groups, width] positions in the evidence; only the first `count` of a row mean anything
    count: Array  # [groups] at least 1
    features: Array  # [groups, most features], padded with 0; no columns for a policy that is not contextual
    per_click: Array  # [ads]
    per_impression: Array  # [ads]
    lift: Array  # [groups] how much more than average this placement is clicked; 1 for a contextual policy

    @property
    def eligible(self) -> Array:
        """[groups, width] which entries of `ads` compete."""
        eligible: Array = np.arange(self.ads.shape[1]) < self.count[:, None]
        return eligible

    def worth(self, rates: Array) -> Array:
        """[groups, width] what each entry would earn at these click rates; minus infinity for padding."""
        worth = rates * self.per_click[self.ads] + self.per_impression[self.ads] / self.lift[:, None]
        return np.where(self.eligible, worth, -np.inf)
