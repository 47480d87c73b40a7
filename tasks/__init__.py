"""Steps as Prefect tasks."""
