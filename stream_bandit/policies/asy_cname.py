"""Asy-CNAME: Syn-CNAME with estimates that are refreshed only every so many decisions, damping the latest events."""

import numpy as np
from pydantic import PositiveInt

from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.evidence import TRIES, Evidence
from stream_bandit.policies.lookup import find_positions
from stream_bandit.policies.syn_cname import SynCname


class AsyCname(SynCname):
    name = "asy-cname"

    every: PositiveInt = 1000  # decisions between refreshes

    def clicks_and_exposure(self, evidence: Evidence, memory: Arrays) -> tuple[Array, Array]:
        decisions = evidence.ledger.lifetime_totals()[1][TRIES]
        if "refreshed_at" not in memory or abs(decisions - float(memory["refreshed_at"])) >= self.every:
            # The added column of zeros serves the ads that arrive before the next refresh.
            counts = np.pad(super().clicks_and_exposure(evidence, memory), ((0, 0), (0, 1)))
            memory.update(refreshed_at=np.array(decisions), ads=evidence.ad_keys, counts=counts)
        clicks, exposure = memory["counts"][:, find_positions(memory["ads"], evidence.ad_keys)]
        return clicks, exposure
