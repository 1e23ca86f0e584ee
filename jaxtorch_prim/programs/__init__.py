"""The user's call and what is derived from it: derivatives, batches and shards."""
