"""`safeloader.load` and `safeloader.save`. Both run in the caller's process, and use no workers.

`load` reads what `torch.save` or `pickle.dump` wrote. It verifies every checksum that the file has,
and runs none of the file's code unless it is given `trusted=True`. `save` writes an ordinary
`torch.save` file, in such a way that a crash or a full disk cannot spoil the old file.

    reader.py         `load`: finds a file's format, and reads its pickles and tensor data
    byte_streams.py   gets verified bytes out of a file, compressed data or a zip archive
    unpicklers.py     builds the object in one pickle, and works out why that failed
    restricted.py     the unpickler for a file that is not trusted
    opcodes.py        reads a pickle's opcodes without building anything
    restrictions.py   what a pickle may name, and how deeply it may nest, without trust
    placeholders.py   what takes the place of an object, with `unknown="placeholder"`
    load_errors.py    what can be wrong with a file, and the message for each case
    writer.py         `save`: trims the tensors, and writes them
    drafts.py         replaces a file in one step, and deletes the drafts of killed processes

To let `load` build a new type without trust, change `restrictions.py`. To give a helpful error for
a new foreign format, add its signature to `_FOREIGN_SIGNATURES` in `reader.py`.
"""

from safeloader._checkpoint.reader import load
from safeloader._checkpoint.writer import save

__all__ = ["load", "save"]
