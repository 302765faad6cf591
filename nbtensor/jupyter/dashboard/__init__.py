"""The dashboard in a notebook, for `fit`, `live` and `compare`."""
