"""The worker: its loop, shard ownership, recovery and monitoring."""
