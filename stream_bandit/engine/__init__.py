"""Chooses ads and learns from late clicks. It does no I/O and reads no clock.

The names here are all that the rest of the product may use. Start reading at `core.py`.
"""

from stream_bandit.engine.api import Decisions, Engine
from stream_bandit.engine.batches import NO_AD, REASON_NAMES, DecisionRows, Events, Offer, Reason, Requests
from stream_bandit.engine.catalog.ad import AMBIGUOUS_AMOUNT, Ad, ads_from, negation_in, parse_ad, parse_new_ad
from stream_bandit.engine.catalog.prices import campaign_keys
from stream_bandit.engine.catalog.rule_columns import LIMIT_FIELDS
from stream_bandit.engine.core import Changes, Core, Options
from stream_bandit.engine.event_time import AFTER_TIME, BEFORE_TIME, PENDING_MS, Watermarks
from stream_bandit.engine.inputs import events_from, refuse_faults, requests_from
from stream_bandit.engine.join.events import CLICK, EVENT_KINDS, RENDER, EventKind, OutcomeKind, Outcomes
from stream_bandit.engine.metrics import Metrics, arm_rows, lift, totals
from stream_bandit.engine.outcomes.predictor import Prediction
from stream_bandit.engine.periods import YEAR_9000, forget_past_periods
from stream_bandit.engine.rules.lease import LeaseClaim
from stream_bandit.engine.select.probabilities import ChoiceSet, Probabilities
from stream_bandit.engine.state import State
from stream_bandit.engine.storage import ad_keys_in, read_checkpoint

__all__ = [
    "AFTER_TIME",
    "AMBIGUOUS_AMOUNT",
    "BEFORE_TIME",
    "CLICK",
    "EVENT_KINDS",
    "LIMIT_FIELDS",
    "NO_AD",
    "PENDING_MS",
    "REASON_NAMES",
    "RENDER",
    "YEAR_9000",
    "Ad",
    "Changes",
    "ChoiceSet",
    "Core",
    "DecisionRows",
    "Decisions",
    "Engine",
    "EventKind",
    "Events",
    "LeaseClaim",
    "Metrics",
    "Offer",
    "Options",
    "OutcomeKind",
    "Outcomes",
    "Prediction",
    "Probabilities",
    "Reason",
    "Requests",
    "State",
    "Watermarks",
    "ad_keys_in",
    "ads_from",
    "arm_rows",
    "campaign_keys",
    "events_from",
    "forget_past_periods",
    "lift",
    "negation_in",
    "parse_ad",
    "parse_new_ad",
    "read_checkpoint",
    "refuse_faults",
    "requests_from",
    "totals",
]
