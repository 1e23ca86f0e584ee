"""The graph and auto backends, which replay a graph on libtorch's kernels."""
