"""Reading stored samples: their tables, the split into training and held-out, and the source of their states."""
