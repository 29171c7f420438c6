"""Asks the planned nodes, weighs their bids, and commits the awards."""
