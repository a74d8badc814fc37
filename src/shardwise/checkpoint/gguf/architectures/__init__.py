"""For each of GGUF's architectures, the way back to the model that the file was converted from."""
