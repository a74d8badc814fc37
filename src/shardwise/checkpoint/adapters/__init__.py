"""PEFT adapters, which are merged into the weights as those are read."""
