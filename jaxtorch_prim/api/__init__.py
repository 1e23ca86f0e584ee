"""make_primitive: from Python calls and modules to flat programs, and back."""
