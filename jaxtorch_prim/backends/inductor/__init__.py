"""The inductor backend: a graph as a library that PyTorch compiles and the handler runs."""
