"""Lets a warm worker keep a dataset's plain data from one epoch to the next.

Each long container of plain data (see `plain_data.py`) is taken out of the dataset's pickle. All of
them go into one second pickle, which is made once and loaded once. For each later epoch, both sides
only check that their own objects have not changed. If either side's have, the data is sent or
loaded again, so an epoch starts with the trainer's data, as under fork.

The second pickle is a list of *entries*, and the dataset's pickle refers to an entry by its
position. The long containers are entries. So is each *alias*: an object inside them that the rest
of the dataset or a global also holds. Without that, a worker would get the alias as two objects.

`keeper.py` is the trainer's side, and `shelf.py` is the worker's.
"""
