"""Runs the sweep on Ray Tune. Only `ray_internal` uses private APIs of Ray."""
