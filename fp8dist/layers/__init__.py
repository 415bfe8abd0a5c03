"""The linear layer and its three products."""
