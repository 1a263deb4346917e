"""Backups: one archive of the database, the stored files and the secret key."""
