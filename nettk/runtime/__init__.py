"""Plans that run a model: the training step, inference, and gradients on request."""
