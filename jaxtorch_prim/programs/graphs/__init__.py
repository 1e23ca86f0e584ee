"""Graphs of ATen operators: recording them, and rewriting them."""
