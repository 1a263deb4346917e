"""The node agent. It imports neither Django nor the scheduler. Internal."""
