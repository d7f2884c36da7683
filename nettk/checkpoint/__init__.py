"""Saving a run, and carrying on from the file in a script that is run again."""
