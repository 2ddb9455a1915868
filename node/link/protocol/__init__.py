"""The messages and the state machine of the exchange. Nothing here does I/O."""
