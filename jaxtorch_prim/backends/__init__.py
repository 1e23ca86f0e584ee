"""Turns a program into something that runs on tensors."""
