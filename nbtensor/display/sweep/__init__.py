"""The view of a sweep: every curve on one chart, the effect of each setting, and a table."""
