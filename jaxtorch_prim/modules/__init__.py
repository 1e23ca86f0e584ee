"""The wrapped module: its weights, and the private copy of it that a call runs."""
