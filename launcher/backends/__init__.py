"""Where a run's nodes are started. Each backend is a subclass of `base.Backend`."""
