"""Both sides: the messages between the front end and the engine."""
