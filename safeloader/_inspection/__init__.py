"""Reads objects and source code without running either, for the check and the snapshot.

graph.py      walks from an object to what it holds, and writes the path to each
parts.py      takes an object apart, and puts it together again
changes.py    notices that objects have changed, and puts them back
values.py     recognises random generators and dense tensors
ownership.py  tells the user's classes and functions from those of libraries
source.py     finds definitions and assignments in source text
names.py      tells which names a function uses
sources.py    notices that a source file has been edited
"""
