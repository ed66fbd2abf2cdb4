"""The private parts of `torch.nn.Module` that the payload relies on."""

SUBMODULES = "_modules"  # the key, in a module's `__dict__`, of its submodules by name
