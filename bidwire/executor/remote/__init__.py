"""What runs in a worker's task. It is sent there as text, so it imports nothing of Bidwire's."""
