"""Corpus preparation: from source files to shuffled shards of token ids."""
