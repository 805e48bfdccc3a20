"""Prompts in and out: prompt files, PEFT folders, arrays and the Hub."""
