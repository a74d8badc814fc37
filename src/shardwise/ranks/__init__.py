"""Starting, placing, talking to and supervising rank processes."""
