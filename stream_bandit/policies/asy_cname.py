"""Asy-CNAME: Syn-CNAME with estimates that are refreshed only every so many decisions, damping the latest events."""

import numpy as np
from pydantic import PositiveInt

from stream_bandit.columns.kernel import Array, Arrays
from stream_bandit.evidence import TRIES, Evidence
from stream_bandit.policies.rates import places
from stream_bandit.policies.syn_cname import SynCname


class AsyCname(SynCname):
    name = "asy-cname"

    every: PositiveInt = 1000

    def observed(self, evidence: Evidence, memory: Arrays) -> tuple[Array, Array]:
        decisions = evidence.ledger.ads.sums[:, TRIES].sum()
        if "refreshed_at" not in memory or abs(decisions - float(memory["refreshed_at"])) >= self.every:
            counts = np.pad(super().observed(evidence, memory), ((0, 0), (0, 1)))
            memory.update(refreshed_at=np.array(decisions), ads=evidence.ad_keys, counts=counts)
        clicks, exposure = memory["counts"][:, places(memory["ads"], evidence.ad_keys)]
        return clicks, exposure
