"""The check that a rank makes at start-up: each kind of operation of its model, against the reference backend."""
