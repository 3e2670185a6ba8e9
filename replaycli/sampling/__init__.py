"""Batches from a buffer. Which rows may be drawn, how they are chosen and what is read for them are kept apart."""
