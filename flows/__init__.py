"""A plan as a Prefect flow."""

from quantship.system.machine import turn_telemetry_off

turn_telemetry_off()  # Prefect reads its settings once, on import
