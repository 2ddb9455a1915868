"""The topology file as typed and frozen settings, and the run's identity. It needs no torch."""
