"""Device code, and the facts that it shares with C++ and Python. Nothing here is public.

The build imports this folder on its own, so it uses relative imports and never imports torch.
`facts/` does not import Triton either.
"""
