"""Saving a run, and making sure that it is the same run that resumes."""
