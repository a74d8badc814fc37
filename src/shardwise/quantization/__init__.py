"""Both sides: quantized matrices. `formats` are the ways to hold one, and `methods` the ways checkpoints store one."""
