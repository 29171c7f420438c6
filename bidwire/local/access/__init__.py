"""Who may connect to the cluster of `bidwire up`, and with which credentials."""
