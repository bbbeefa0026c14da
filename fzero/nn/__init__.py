"""`nn.Module`s as pure functions of a dict of tensors."""
