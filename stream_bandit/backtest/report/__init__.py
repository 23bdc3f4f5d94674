"""A backtest's result, as data, as sentences and as a page."""
