"""Reads pickles and torch files as plain data, without importing or calling anything that they name.

`loader` is the way in. Bytes go to `streaming`, or through `screen` to its unpickler, within a `budget`. Names resolve
to checked constructors or to `stand_ins`, which `contents` unpacks afterwards.
"""
