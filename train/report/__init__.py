"""What a run tells its user: the log, metrics, wandb, plots, profiles and diagnoses."""
