"""Stores a session's state in the database, and takes over shards from what is stored."""
