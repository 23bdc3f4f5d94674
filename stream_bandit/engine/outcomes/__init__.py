"""The readers of the join's outcomes: billing, learning and the tracker watch, and the predictor of click rates."""
