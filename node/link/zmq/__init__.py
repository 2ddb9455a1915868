"""The sockets, the keys, and the thread that carries out what the protocol decides."""
