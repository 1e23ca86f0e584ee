"""Benchmarks beside the other ways to call PyTorch from JAX. Run `python -m bench`."""
