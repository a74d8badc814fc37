"""All-reduce and all-gather between ranks."""
