"""Finding a model's files and reading slices of its tensors."""
