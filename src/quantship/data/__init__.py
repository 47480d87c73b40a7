"""Calibration and evaluation text: reading rows, and turning them into tokens."""
