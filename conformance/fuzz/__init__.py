"""Generates short torch programs, and compares their transformations with plain PyTorch."""
