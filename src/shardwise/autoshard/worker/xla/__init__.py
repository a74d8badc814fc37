"""Any module as XLA programs: torch traces one device's part, and torchax gives each operation in JAX."""
