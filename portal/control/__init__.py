"""The tick, and the conversation with agents."""
