"""The fast path, which reads a large pickle in flat memory, or else leaves it to the plain one.

`outline` is the way in. It runs the opcodes around the long lists on a `machine`, and hands their items to a `lifter`.
That finds the items' `patterns` in a `window` of the file, runs one item of each of their `forms`, and lifts the values
of all others into the columns of its `holes`. A `lists.LiftedList` stands for the list.
"""
