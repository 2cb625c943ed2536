"""Presentation of a run's results: the console summary, tables, plots and report.html."""
