"""Programs: flat torch computations, closed under differentiation and batching. No JAX."""
