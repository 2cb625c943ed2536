"""Pre-training: reads token shards, and writes one checkpoint per budget."""
