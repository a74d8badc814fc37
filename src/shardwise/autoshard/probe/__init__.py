"""Finding a module's plan by running it on stand-in weights, and checking the plan.

It runs in the caller, or on the first rank of a mesh. Every rank also uses the check, for branches that are new to it.
"""
