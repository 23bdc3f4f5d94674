"""Checks and measures the ad rules."""
