"""AdamW, and the clipping that any optimizer can share."""
