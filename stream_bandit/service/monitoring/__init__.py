"""A worker's summary, alarms, metrics and health. Nothing here changes the session or the engine."""
