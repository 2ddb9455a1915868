"""A file for each strategy. `base.Strategy` is the interface, which the user's own strategies share."""
