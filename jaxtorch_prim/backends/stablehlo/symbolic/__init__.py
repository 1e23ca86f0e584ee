"""Code at symbolic sizes, for `jax.export`."""
