"""Lets the agent into running tasks: their terminals and inputs, and further commands in them."""
