"""Inputs that are not on this machine: buckets, the hub, and Git."""
