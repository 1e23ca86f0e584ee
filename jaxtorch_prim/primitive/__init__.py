"""The JAX primitive and its rules. Each rule derives a program and binds again. No torch."""
