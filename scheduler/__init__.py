"""The scheduler: pure functions with no Django, I/O, clock or randomness. Internal."""
