"""What a config costs, found without running it."""
