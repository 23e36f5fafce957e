"""What agents share: `fit`, optimisers, shuffling, running statistics and wrapping."""
