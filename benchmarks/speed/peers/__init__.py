"""What a team would build instead. Each runs as its own process, and imports nothing of the product."""
