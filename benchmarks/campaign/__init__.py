"""The parts of the fault campaign. Each trial raises AssertionError if it finds harm."""
