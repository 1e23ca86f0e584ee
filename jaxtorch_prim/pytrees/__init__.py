"""Takes containers and objects apart into arrays, and puts them together again."""
