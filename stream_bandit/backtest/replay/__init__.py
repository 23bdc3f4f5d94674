"""Takes engines through a Log, step by step."""
