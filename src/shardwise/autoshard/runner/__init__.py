"""Running a model's own code on the engine's steps. The ranks do so, and so does the check that chooses a route."""
