"""Empty. It goes when the tests no longer preload it."""
