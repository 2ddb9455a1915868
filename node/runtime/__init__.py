"""A node as a process: its signals and threads, its checkpoints, its start and its end."""
