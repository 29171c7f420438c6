"""Answers "what if": where tasks would go, and what is in their way. Nothing here changes the cluster."""
