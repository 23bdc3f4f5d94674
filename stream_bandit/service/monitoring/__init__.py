"""What a worker notices and says about itself: its summary, alarms, metrics and health."""
