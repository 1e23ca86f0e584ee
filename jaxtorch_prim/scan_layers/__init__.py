"""`scan_layers=`: a model as stages, with a `lax.scan` over one layer between them."""
