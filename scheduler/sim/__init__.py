"""The simulator: traces in, the same `decide`, figures out."""
