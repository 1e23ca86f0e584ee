"""Corrects what torch's fake kernels get wrong or leave out."""
