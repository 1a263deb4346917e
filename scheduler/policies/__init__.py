"""One module a policy. Each is a function that changes a `Trial`."""
