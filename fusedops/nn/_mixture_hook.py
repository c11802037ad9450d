"""Imported after transformers' table of ways to run experts, so that a pickled model finds ours."""

from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from . import _mixture

ALL_EXPERTS_FUNCTIONS.register(_mixture.IMPLEMENTATION, _mixture.forward)
