"""Every private or version-dependent import of JAX and of torch."""
