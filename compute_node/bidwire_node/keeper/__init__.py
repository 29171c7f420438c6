"""The keeper: the one process of a node that owns its tasks, and outlives the agent."""
