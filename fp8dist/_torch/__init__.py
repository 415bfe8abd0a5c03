"""Every private name of PyTorch that fp8dist uses or overrides."""
