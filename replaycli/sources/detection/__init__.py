"""Finds a file's layout, starting from `choose_reading`.

`nesting` and `proposals` list the layouts, and `scoring` ranks the ways to assign the roles in each, on a
sample. `ordering` completes the best one, and `audit` checks it against every row. All weights are in `priors`.
"""
