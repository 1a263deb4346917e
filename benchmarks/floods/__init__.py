"""One user floods a portal that is under a memory cap, while another goes on working."""
