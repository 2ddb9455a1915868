"""A file for each kind of data, which reads it into a `Pool`."""
