"""Checks graphs whose weights have no data: region by region, on weights that are made up."""
