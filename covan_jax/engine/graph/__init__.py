"""The module as one graph of tensors that lasts through the passes, and its quotient."""
