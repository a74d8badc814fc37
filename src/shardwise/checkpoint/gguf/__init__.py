"""GGUF files, read back into the config, tokenizer and tensors that llama.cpp's converter started from."""
