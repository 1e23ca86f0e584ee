"""Connects programs to the native handler, which XLA calls."""
