"""The ads: their fields, their prices, and their rules as arrays."""
