"""Charts and heatmaps."""
