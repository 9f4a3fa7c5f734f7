"""Building blocks that drafters share: FP8, fused kernels, projections and losses."""
