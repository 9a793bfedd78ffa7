"""The code behind the commands other than `train`."""
