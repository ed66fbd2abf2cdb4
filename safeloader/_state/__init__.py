"""Finds the state that worker code reads, and the settings of the trainer's process."""
