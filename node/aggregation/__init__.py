"""A model through a round: flattened, encoded, combined and written back."""
