"""Quantized matrices: one form in memory, however a checkpoint stores them."""
