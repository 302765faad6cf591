"""`fit` and its run. It reports to a watcher, and draws nothing."""
