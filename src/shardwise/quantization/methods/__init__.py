"""A module for each `quant_method`. It checks the settings, and presents each matrix as a lazy GroupedTensor."""
