"""From a model's name and the user's options to running ranks."""
