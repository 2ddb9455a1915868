"""A process for each node, on this machine."""
