"""Loads the product and its kernels once, in the process that commands are forked from."""

import stream_bandit.cli  # noqa: F401
from stream_bandit.service.run import warm_up
from stream_bandit.settings import Settings

warm_up(Settings())
