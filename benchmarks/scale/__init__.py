"""A large cluster under load: see __main__.py."""
