"""Finds the user's objects that the code can reach, and says which of them has changed."""
