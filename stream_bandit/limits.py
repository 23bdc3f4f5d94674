"""Bounds on input and memory, set above real use. docs/limits.md lists them for users."""

MAX_MESSAGE_BYTES = 256 * 1024  # A decision repeats its request, and must fit Kafka's default 1 MB.
MESSAGE_TOO_LARGE = f"the message is larger than {MAX_MESSAGE_BYTES} bytes"
MAX_DEAD_LETTER_BYTES = 900_000  # A longer message is cut, to leave room for its headers.
MAX_ORDINARY_BATCH_BYTES = 4 * 1024 * 1024  # Larger Kafka batches are fetched one at a time, to bound memory.
MAX_ID_BYTES = 256
MAX_AHEAD_MS = 86_400_000  # How far a record's time may be ahead of the worker's clock.
MAX_FEATURES = 64  # Of each kind: a request's context, its numbers, an ad's features.
MAX_TAG_VALUES = 1000  # In one request, over all its keys.
MAX_CANDIDATES = 10_000  # Also bounds `exclude`.
MAX_ADS = 1_000_000
MAX_OPEN_IMPRESSIONS = 200_000_000  # About 12 GB before features. Add workers well before this.
MAX_PENDING_EVENTS = 8_000_000  # Clicks or renders that wait for their request.
MAX_UNSERVED = 4_000_000  # Requests with no ad, remembered for their retries. Past this, the older half is forgotten.
MAX_FREQUENCY_LOG_ROWS = 50_000_000  # Impressions kept for frequency caps: about 1.7 GB. Add workers before this.
MAX_TARGETING_VALUES = 10_000  # For one context key. Also bounds `placements`.
MAX_SCHEDULE_ENTRIES = 168  # One for each hour of the week.
MAX_NAME_CHARACTERS = 1024
MAX_FREQUENCY_WINDOW_S = 90 * 86_400
MAX_TALLY_CELLS = 1_000_000  # Past this, the least-seen half of an evidence table is forgotten.
MAX_WINDOW_S = 30 * 86_400
REMOVED_AD_DAYS = 30  # An ad that has been out of the catalog for this long is freed from memory.
