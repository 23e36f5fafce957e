"""A collector plays a batch of environments. It knows neither a loss nor how a run is stored."""
