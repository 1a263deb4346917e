"""How the scheduler compares, in the simulator. Run as `python -m benchmarks.scheduling`."""
