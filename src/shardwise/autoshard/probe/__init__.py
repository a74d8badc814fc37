"""Finding a module's plan by running it on stand-in weights, and checking the plan."""
