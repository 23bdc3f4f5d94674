"""Avro: framing, writer schemas and the schema registry, and batches of bodies to and from Arrow."""
