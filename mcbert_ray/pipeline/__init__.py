"""Run orchestration: preflight validation, the driver's lease, stage execution and status."""
