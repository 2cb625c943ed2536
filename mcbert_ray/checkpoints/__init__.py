"""Checkpoints: their index, their integrity and their Transformers format."""
