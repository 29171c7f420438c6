"""Clients' commands, and the views and explanations that answer them."""
