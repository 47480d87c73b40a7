"""Files, processes, the machine and pinned environments: what any step may need of the system."""
