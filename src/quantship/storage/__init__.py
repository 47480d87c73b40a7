"""What lasts between runs: the store, published versions, and copies of remote inputs."""
