"""A rank's entry point."""
