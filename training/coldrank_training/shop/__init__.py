"""A simulated shop, on whose logs and visitors the manual can be followed."""
