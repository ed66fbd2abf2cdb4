"""How a child process is set up: its environment, signals, output and status page."""
