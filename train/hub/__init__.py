"""Models in the Hugging Face format: starting from one, and exporting one."""
