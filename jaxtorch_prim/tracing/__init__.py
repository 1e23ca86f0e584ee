"""Runs the user's code under watch, and records it as a `Trace`."""
