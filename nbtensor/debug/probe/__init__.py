"""`probe`: run a model once, and keep each layer's value, gradient and attention weights."""
