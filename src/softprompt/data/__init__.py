"""Rows in from the files and objects that users hold, and predictions out."""
