"""What both the trainer and workers run: making a batch, seeding, messages and failures."""
