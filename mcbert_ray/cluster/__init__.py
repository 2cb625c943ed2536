"""Connecting to a Ray cluster, and allocating its devices."""
