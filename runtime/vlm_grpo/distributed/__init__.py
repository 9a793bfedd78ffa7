"""Training on several ranks: the engines, communication between ranks, and failure detection."""
