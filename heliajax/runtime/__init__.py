"""Running a model on the host: `Model`, loading, batching and data sets."""
