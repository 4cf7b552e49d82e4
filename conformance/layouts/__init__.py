"""Records one training step, and compares two records: of two parallel layouts, or of two versions."""
