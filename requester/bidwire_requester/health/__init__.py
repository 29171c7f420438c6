"""Which nodes fail tasks that do well elsewhere. It is kept in memory, and a new leader learns it again."""
