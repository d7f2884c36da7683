"""What a net is, apart from any plan for running it."""
