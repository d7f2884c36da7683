"""A training run: its state, and the engine that takes its updates."""
