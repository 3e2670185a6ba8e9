"""Work that comes in parts, one for each file or shard: done here in turn, or by Dask workers, with the same results.

`tasks` says what a part is, `running` does the parts or hands them out, and `cluster` alone imports Dask.
"""
