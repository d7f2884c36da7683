"""Samples as users hold them, and their way onto the device as batches."""
