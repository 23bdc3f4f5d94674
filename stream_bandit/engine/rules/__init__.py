"""The contracts an ad business keeps: where and when an ad may run, what it earns, and when it must stop."""
