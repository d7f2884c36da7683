"""Training on several processes or threads."""
