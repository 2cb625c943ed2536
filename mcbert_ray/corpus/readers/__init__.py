"""Readers of the corpus's source files."""
