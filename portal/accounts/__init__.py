"""Users, teams, caps and tokens."""
