"""Looking at what a recipe has stored, without running it."""
