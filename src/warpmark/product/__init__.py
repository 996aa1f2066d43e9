"""The matrix product, with its fused epilogue."""
