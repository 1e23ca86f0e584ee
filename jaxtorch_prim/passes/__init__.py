"""Rewrites and analyses of graphs. None of them runs the user's code."""
