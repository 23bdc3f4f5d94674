"""Array building blocks that know nothing about ads."""
