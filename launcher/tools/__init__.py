"""What the small commands do: `check`, `keys`, `topology` and `watch`."""
