"""MXNet's interface, as thin adapters over nbtensor."""
