"""Storing a session's state in the database, and taking over shards from it."""
