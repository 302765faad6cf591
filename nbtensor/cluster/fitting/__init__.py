"""`fit(cluster=...)`: the workers share each batch, and the client keeps the weights."""
