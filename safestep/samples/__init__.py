"""Follows samples from the dataset to the model, so that an incident can name them."""
