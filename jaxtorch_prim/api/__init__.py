"""What users import: `make_primitive`, its wrapper, and the base of the two layers."""
