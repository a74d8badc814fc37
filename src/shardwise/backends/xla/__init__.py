"""The decoder as XLA programs, in JAX. One process drives all the devices."""
