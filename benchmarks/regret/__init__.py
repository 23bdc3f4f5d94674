"""Regret of every policy beside tuned peers, in worlds whose click rates are known."""
