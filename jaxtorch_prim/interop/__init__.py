"""Moves arrays and functions between JAX and torch."""
