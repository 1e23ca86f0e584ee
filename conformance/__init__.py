"""Runs the operator and module samples that PyTorch tests itself with through make_primitive."""
