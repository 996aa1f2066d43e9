"""Softmax attention: dense, over a paged cache, and MLA."""
