"""Serving a checkpoint with real vLLM, and questioning it."""
