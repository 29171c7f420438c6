"""The ranker chain: which nodes may run a task, and which of them are preferred."""
