"""The plans of `noise`: which rows are hit, and how numbers and discrete values change there."""
