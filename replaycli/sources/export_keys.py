"""The keys under which an export describes itself, for `convert` to find."""

HISTORY_KEY = "replaycli_history"
DERIVED_KEY = "replaycli_derived"
"""In D4RL's `metadata/`: the dataset that was added for another tool's loader, and is no field."""
SPARE_KEY = "replaycli_spare_infos"
"""In Minari's HDF5 file, as JSON: the infos whose `first` or `last` value only makes up Minari's length."""
