"""`Trainer`, and the loop of `fit`."""
