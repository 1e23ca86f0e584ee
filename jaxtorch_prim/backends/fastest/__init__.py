"""`backend="fastest"`: times the ways to run each program, and takes the quickest."""
