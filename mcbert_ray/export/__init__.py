"""Exports the best trials of a run as Transformers models or as a GLUE submission. Needs no Ray."""
