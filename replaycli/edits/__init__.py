"""The commands that write an edited copy. Each makes a plan from the whole dataset, and applies it block by block."""
