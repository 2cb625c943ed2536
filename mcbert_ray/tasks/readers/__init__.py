"""Readers of GLUE and of custom task files."""
