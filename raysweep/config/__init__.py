"""What users declare: experiments, options, search spaces and objectives. Imports no third-party numerics."""
