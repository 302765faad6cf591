"""The loss and the metrics of a model on all of some data."""
