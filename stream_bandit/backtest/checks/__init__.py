"""Looks for the flaws of real logs that would make one policy seem better than its equal."""
