"""Readers for labelled data sets in their original layouts. No torch."""
