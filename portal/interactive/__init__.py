"""The ways into a running job: streams through its agent, and web tools over them."""
