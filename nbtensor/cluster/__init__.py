"""Training, sweeps and split graphs on Dask."""
