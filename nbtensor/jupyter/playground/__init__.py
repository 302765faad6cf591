"""The playground's data (samples.py), model (experiment.py) and controls (session.py)."""
