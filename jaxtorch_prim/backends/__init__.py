"""The ways to run a program. `registry` lists them."""
