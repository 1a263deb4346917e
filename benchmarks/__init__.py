"""Measurements. Each is a command; docs/performance.md has the figures."""
