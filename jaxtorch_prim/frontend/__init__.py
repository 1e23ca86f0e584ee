"""Turns a Python call, with its arguments, module and results, into a flat call on tensors."""
