"""How a call runs on a mesh: the types of its results, and the program for each shard."""
