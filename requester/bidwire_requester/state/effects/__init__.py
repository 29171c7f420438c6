"""What each record does to the durable state."""
