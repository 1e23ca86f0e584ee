"""Arrays to tensors and back, and the dtypes that both have."""
