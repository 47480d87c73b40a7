"""Checkpoints on disk: describing, reading and writing them."""
