"""Weights between files, a module and JAX."""
