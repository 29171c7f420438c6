"""The connection to NATS, and what proves each party to it."""
