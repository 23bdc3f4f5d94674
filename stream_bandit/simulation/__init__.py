"""Worlds whose click rates are known, and traffic from them."""
