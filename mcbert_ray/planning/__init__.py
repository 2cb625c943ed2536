"""Estimates of an experiment's steps, time, cost and disk usage, before it runs."""
