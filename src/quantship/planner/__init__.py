"""From a spec to a plan, reading no weights and importing neither torch nor Prefect."""
