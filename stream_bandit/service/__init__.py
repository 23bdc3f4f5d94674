"""The worker: its loop, shard ownership, recovery and monitoring. Start reading at `worker.py`."""
