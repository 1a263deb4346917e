"""A seeded chaos run: real processes are killed, cut off and starved of disk while jobs run."""
