"""What agents share: `fit`, optimisers, shuffling, a replay, running statistics and wrapping."""
