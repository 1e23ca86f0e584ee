"""Runs the user's code with each operator checked, and records it as a `Trace`."""
