"""What a user calls on a whole model."""
