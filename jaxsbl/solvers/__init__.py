"""The solvers, and the one loop that drives them."""
