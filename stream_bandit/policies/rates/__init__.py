"""The model of click rates that policies share.

An ad's rate in a context is its own rate times one factor, called a lift, for each feature of the request. Clicks
are Poisson, and every factor has a gamma prior whose variance is learned from the data (empirical Bayes).

- `prior` has the gamma-Poisson arithmetic, and says what to expect of an ad before its own clicks.
- `context` estimates the lifts.
- `estimate` puts those two together. Start reading at its `estimate_rates`.
- `drift` discounts an ad's past if its rate has changed.
"""

from stream_bandit.policies.rates.context import ANY_REQUEST, overlap_statistics, rates_in_context, records_overlap
from stream_bandit.policies.rates.drift import forget_changed
from stream_bandit.policies.rates.estimate import Rates, estimate_rates
from stream_bandit.policies.rates.prior import fit_prior, overall_rate, prior_rates, smoothed_rates

__all__ = [
    "ANY_REQUEST",
    "Rates",
    "estimate_rates",
    "fit_prior",
    "forget_changed",
    "overall_rate",
    "overlap_statistics",
    "prior_rates",
    "rates_in_context",
    "records_overlap",
    "smoothed_rates",
]
