"""What `bidwire plan` does: finds how many of each candidate machine a workload needs."""
