"""Choosing between the drafters that a store holds: listing, comparing and publishing them."""
