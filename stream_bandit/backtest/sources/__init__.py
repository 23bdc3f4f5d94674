"""Makes a Log from a file or from a deployment's topics."""
