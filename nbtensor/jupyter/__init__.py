"""Everything that talks to IPython: the extension, and views as the notebook receives them."""
