"""One cell run many times, with other values for some of its names."""
