"""What a node keeps on disk. docs/reference/run-folder.md gives the formats."""
