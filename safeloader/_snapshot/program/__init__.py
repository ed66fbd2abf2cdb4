"""The program around the dataset: its script, its modules, its settings and its libraries."""
