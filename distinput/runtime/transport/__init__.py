"""Moving calls and values between processes."""
