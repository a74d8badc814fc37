"""Both sides: lazy tensors that are read a slice at a time, and their dtypes."""
