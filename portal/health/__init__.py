"""Faults and waste."""
