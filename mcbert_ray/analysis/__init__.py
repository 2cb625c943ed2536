"""Statistics of a run's trials. This package imports neither Matplotlib, Jinja nor Rich."""
