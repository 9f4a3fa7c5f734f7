"""What comes after a run: listing, comparing, promoting, publishing and following drafters, audits and `gc`."""
