"""The user's Python objects: one walk over them, one watch, one copy and one comparison."""
