"""What a run's figures say about each layer, and trials that suggest rates."""
