"""Kafka as the product needs it: the broker protocol, its client, and readers that keep their own offsets."""
