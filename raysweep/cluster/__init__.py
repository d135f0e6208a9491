"""Job submission to a Ray cluster: code upload, requirement checks and log streaming."""
