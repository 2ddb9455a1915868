"""One file for each target. Its `measure` yields rows of the table."""
