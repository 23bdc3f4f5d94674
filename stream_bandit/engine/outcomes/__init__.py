"""The readers of the join's outcomes: billing, learning, and the watch on the click tracker."""
