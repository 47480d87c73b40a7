"""What lasts between runs: finished steps by key, file digests, and published versions."""
