"""Everything that is kept in JetStream: the journal, its snapshots, task output and the bid stream."""
