"""The training loop and what it stands on: batches, schedules, the replayed step, checkpoints and ranks."""
