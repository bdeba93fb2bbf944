"""Files that ship inside the package."""

from pathlib import Path

DEMO_CLIP = Path(__file__).with_name("demo.mp4")
"""Frames 530 to 769 of PETS 2009 S2.L1, credited in NOTICE."""
