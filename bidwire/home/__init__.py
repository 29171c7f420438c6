"""BIDWIRE_HOME: this user's lasting state, and how a command finds its cluster from it."""
