"""Runs the user's code ahead of time: the recorder, and the trial run."""
