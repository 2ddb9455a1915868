"""Writing a Compose file, and what its containers run. Users' files name `services`, so it stays where it is."""
