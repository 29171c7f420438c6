"""Clusters on this machine: their NATS server, their credentials, and the temporary cluster."""
