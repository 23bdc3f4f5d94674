"""The model of click rates that the contextual policies share.

An ad's rate in a context is its own rate times one lift for each feature of the request. Clicks are taken
as Poisson, and every factor as gamma, with a variance that is learned.
"""

from stream_bandit.policies.rates.context import rates_in_context
from stream_bandit.policies.rates.drift import forget_changed
from stream_bandit.policies.rates.estimate import estimate_rates
from stream_bandit.policies.rates.lookup import add_up, columns_of, highest, known_features, places
from stream_bandit.policies.rates.overlap import ANY_REQUEST, record_overlap
from stream_bandit.policies.rates.pairs import count_pairs, gram_matrices
from stream_bandit.policies.rates.prior import prior_rates, review_prior
from stream_bandit.policies.rates.shrinkage import overall_rate, smoothed_rates

__all__ = [
    "ANY_REQUEST",
    "add_up",
    "columns_of",
    "count_pairs",
    "estimate_rates",
    "forget_changed",
    "gram_matrices",
    "highest",
    "known_features",
    "overall_rate",
    "places",
    "prior_rates",
    "rates_in_context",
    "record_overlap",
    "review_prior",
    "smoothed_rates",
]
