"""`sweep`: many configurations, in this process or as tasks on a cluster."""
