"""The requester: keeps the queue, runs the auctions and writes the journal."""
