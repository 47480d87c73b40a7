"""Carrying out a plan. Prefect and `--direct` are two ways to drive the same `Run`."""
