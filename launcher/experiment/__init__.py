"""`difffl experiment`: variants of a topology over seeds, as real launches."""
