"""Steps of the method: arrays in, arrays out."""
