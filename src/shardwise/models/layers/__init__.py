"""One file for each kind of mixer and feed-forward. `interface.py` says what a kind must state."""
