"""Data in; prompt files in and out."""
