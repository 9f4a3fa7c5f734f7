"""What can be known before a run: mistakes in the recipe, the disk budget, rates and hours."""
