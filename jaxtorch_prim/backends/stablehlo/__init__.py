"""The XLA backend: lowers a graph as `jax.lax` operations, in place of the custom call."""
