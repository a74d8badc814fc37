"""Opening a model again without torch or transformers, from what its first opening left in the disk cache."""
