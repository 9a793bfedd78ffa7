def place_in_batch(completions, **_):
    """Differs inside every group, so that neither trainer can skip an update."""
    return [float(index) for index in range(len(completions))]
