"""The warm worker processes that all loaders share."""
