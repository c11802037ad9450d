"""What every op is made of: dtypes, argument checks, strides and the shared arithmetic."""
