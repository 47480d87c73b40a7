"""Whether a checkpoint splits across tensor-parallel ranks."""
