import sqlite3


def connect(name=":memory:"):
    """Return a connection that cannot be sent, since it has a function of its own."""
    connection = sqlite3.connect(name)
    connection.create_function("magnitude", 1, abs)
    return connection
