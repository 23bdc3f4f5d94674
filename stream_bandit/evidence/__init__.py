"""What has been observed, as sums that workers can add together, and the views that policies get of it."""

from stream_bandit.evidence.feedback import Feedback
from stream_bandit.evidence.groups import Groups
from stream_bandit.evidence.ledger import CLICKS, EXPOSURE, TRIES, Ledger, Tally, cell_keys
from stream_bandit.evidence.view import Evidence

__all__ = ["CLICKS", "EXPOSURE", "TRIES", "Evidence", "Feedback", "Groups", "Ledger", "Tally", "cell_keys"]
