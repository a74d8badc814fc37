"""One parametric decoder, and a short description for each family."""
