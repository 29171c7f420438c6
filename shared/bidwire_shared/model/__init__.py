"""A job, its resources and a node, with their units and checks."""
