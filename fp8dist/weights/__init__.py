"""A weight's life under FSDP: shard, scale, cast, gather, hold, drop."""
