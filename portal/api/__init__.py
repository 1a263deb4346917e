"""REST, and the socket that agents dial."""
