"""What a model predicts: the problem type, label encoding, loss, metrics and trivial baseline."""
