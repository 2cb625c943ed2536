from rich.console import Console

from mcbert_ray.report.console import build_console_summary


def capture_summary(run, **console_options):
    """Return the console summary of `run` as plain text."""
    console = Console(**{"width": 80, "soft_wrap": True, "color_system": None} | console_options)
    with console.capture() as capture:
        console.print(build_console_summary(run))
    return capture.get()
