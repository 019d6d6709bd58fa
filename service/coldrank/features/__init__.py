"""Raw values to model inputs, a column at a time. Training and serving share this code."""
