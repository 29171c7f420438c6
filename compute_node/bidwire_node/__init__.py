"""The compute node: bids for tasks and runs them."""
