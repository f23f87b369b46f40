"""From samples to figures: energy, means and peaks, by device and by region."""
