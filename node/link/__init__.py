"""How snapshots travel between neighbours. docs/reference/protocol.md is the specification."""
