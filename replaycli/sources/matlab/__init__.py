"""Reads MAT-files: `version5` and `version73` give the same values, and `time_axis` makes rows and columns of them."""
