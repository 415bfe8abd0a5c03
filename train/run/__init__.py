"""What a run is made of: its folder, its record, its ranks and its sharded model."""
