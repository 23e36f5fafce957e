"""The output of runs for people and other tools: progress, plots, comparisons and video."""
