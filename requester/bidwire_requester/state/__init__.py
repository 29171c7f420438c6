"""What the journal stores: entities, records, and how records apply."""
