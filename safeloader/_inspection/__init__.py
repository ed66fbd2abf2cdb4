"""Reads objects and source code without running either, for the check and the snapshot."""
