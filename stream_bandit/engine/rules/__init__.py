"""Which ads a request may be shown: targeting, flights, frequency caps, budgets and pacing."""
