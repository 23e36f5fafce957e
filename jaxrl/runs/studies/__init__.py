"""A study: each method is tuned with one budget, trained on fresh seeds, and compared."""
