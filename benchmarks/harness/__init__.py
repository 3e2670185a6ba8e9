"""What the benchmarks share: their data, their clocks and their tables."""
