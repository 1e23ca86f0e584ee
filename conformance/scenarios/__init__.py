"""Generated scripts that call a module through JAX, and change it between the calls."""
