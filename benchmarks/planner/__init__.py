"""The planner against exact solvers, brute force and random search."""
