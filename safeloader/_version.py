"""The release's number. The build reads it from this file."""

__version__ = "0.4.0"
