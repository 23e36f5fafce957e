"""What a run gives to people and to other tools: progress, plots, video and exports."""
