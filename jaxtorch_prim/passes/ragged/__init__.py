"""Vectorises the part of a graph whose sizes differ from row to row, with no padding."""
