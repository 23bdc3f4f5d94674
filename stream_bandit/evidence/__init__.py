"""What has been observed, as sums that workers can add together, and the views that policies get of it."""

from stream_bandit.evidence.ledger import CLICKS, EXPOSURE, TRIES, Ledger, Tally, cell_keys
from stream_bandit.evidence.views import Evidence, Feedback, Groups, Impressions, RequestValues, feature_of

__all__ = [
    "CLICKS",
    "EXPOSURE",
    "TRIES",
    "Evidence",
    "Feedback",
    "Groups",
    "Impressions",
    "Ledger",
    "RequestValues",
    "Tally",
    "cell_keys",
    "feature_of",
]
