"""JAX functions and models inside torch code."""
