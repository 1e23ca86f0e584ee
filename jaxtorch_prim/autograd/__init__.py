"""Makes torch's reverse mode safe to differentiate, or raises where it is not."""
