"""Looks at the user's program: its files, frames and objects."""
