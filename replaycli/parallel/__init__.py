"""A task for each file or shard, run in this process or on Dask workers, with the same results."""
