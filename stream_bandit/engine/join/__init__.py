"""Matches renders and clicks to open impressions, and emits what happens to them as signed outcomes."""
