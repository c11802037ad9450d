"""Triton device code and the list of its variants. Private: nothing here is a stable interface.

The build imports this folder on its own, so it uses relative imports and never imports torch.
"""
