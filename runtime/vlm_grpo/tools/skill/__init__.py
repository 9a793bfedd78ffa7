"""The Agent Skill as a folder: its contents, and how it is installed."""
