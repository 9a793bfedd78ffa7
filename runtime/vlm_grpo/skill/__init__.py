"""The Agent Skill as a folder: what it holds, installing it, and its smoke check."""
